// The suite's checks must pass honest bfloat16 arithmetic, and still catch the smallest faults under its bounds.
#include <doctest/doctest.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "backends/reference/backend.h"
#include "core/error.h"
#include "core/small_floats.h"
#include "selftest/oracle.h"
#include "selftest/suite.h"

namespace nibble::selftest {
namespace {

using Checks = std::set<std::string>;

struct Tampering {
  std::function<void(std::vector<float>& weights)> weights;
  std::function<void(Tensor tensor, int batch_rows, std::vector<float>& values)> read;
  std::function<void(Batch& batch)> batch;
  std::function<void(std::vector<OpRecord>& records)> records;
  int threshold = 0;  // Wider batches of Linear take a second route.
};

float narrowed(float value) { return Bfloat16::from(value).value(); }

// The reference back end with the weights and the input of a program's first operator rounded to bfloat16.
class TamperedExecutor final : public Executor {
 public:
  TamperedExecutor(const Backend& backend, Program program, const Limits& limits, const Tampering& tampering)
      : backend_(backend), program_(std::move(program)), tampering_(tampering) {
    if (auto* linear = std::get_if<Linear>(&program_.ops[0])) {
      for (SharedWeight& segment : linear->segments) segment = tampered(*segment);
    }
    inner_ = reference_->load(program_, limits);
  }

  void submit(const Batch& batch) override {
    batch_ = batch;
    if (tampering_.batch) tampering_.batch(batch_);
    inner_->submit(batch_);
  }
  std::vector<int32_t> collect() override {
    std::vector<int32_t> tokens = inner_->collect();
    records_.assign(inner_->records().begin(), inner_->records().end());
    for (OpRecord& record : records_) record.route = &backend_.route(program_.ops[record.op], batch_.kind, record.rows);
    if (tampering_.records) tampering_.records(records_);
    return tokens;
  }
  std::span<const Likelihoods> likelihoods() const override { return inner_->likelihoods(); }
  std::span<const OpRecord> records() const override { return records_; }

  void write(Tensor tensor, std::span<const float> values) override {
    std::vector<float> copy(values.begin(), values.end());
    if (is_rounded(tensor)) {
      input_ = copy;
      std::ranges::transform(copy, copy.begin(), narrowed);
    }
    inner_->write(tensor, copy);
  }
  void read_into(Tensor tensor, std::span<float> out) override {
    std::vector<float> values = is_rounded(tensor) ? input_ : inner_->read(tensor, std::ssize(out) / tensor.cols);
    if (tampering_.read) tampering_.read(tensor, batch_.rows(), values);
    std::copy_n(values.begin(), out.size(), out.begin());
  }
  void copy_slot(int from, int to) override { inner_->copy_slot(from, to); }
  void copy_page(int from, int to) override { inner_->copy_page(from, to); }

 private:
  bool is_rounded(Tensor tensor) const { return tensor.id == 0 && program_.ops.size() == 1; }

  SharedWeight tampered(const Weight& weight) const {
    std::vector<float> values = decode(weight.load());
    std::ranges::transform(values, values.begin(), narrowed);
    if (tampering_.weights) tampering_.weights(values);
    std::vector<uint8_t> bytes(values.size() * sizeof(float));
    std::memcpy(bytes.data(), values.data(), bytes.size());
    return std::make_shared<Weight>(resident("", {Format::kF32, weight.rows(), weight.cols(), share(bytes)}));
  }

  const Backend& backend_;
  Program program_;
  const Tampering& tampering_;
  std::unique_ptr<Backend> reference_ = make_reference_backend({});
  std::unique_ptr<Executor> inner_;
  Batch batch_;
  std::vector<OpRecord> records_;
  std::vector<float> input_;
};

class TamperedBackend final : public Backend {
 public:
  explicit TamperedBackend(Tampering tampering) : tampering_(std::move(tampering)) {
    for (const std::string_view op : {"embed", "linear", "attention", "deltanet", "tap", "select", "sample",
                                      "normalize", "shift", "convolve", "propose"}) {
      routes_.push_back({op, op, Rounding::kBfloat16, Rounding::kBfloat16});
    }
    routes_.push_back({"linear", "linear.wide", Rounding::kBfloat16, Rounding::kBfloat16});
  }

  DeviceInfo device() const override { return {}; }
  Ceilings measure_ceilings() const override { return {}; }
  std::span<const Route> routes() const override { return routes_; }
  const Route& route(const Op& op, RowKind /*kind*/, int rows) const override {
    const bool wide = op_name(op) == "linear" && tampering_.threshold > 0 && rows > tampering_.threshold;
    return wide ? routes_.back() : routes_[op.index()];
  }
  MemoryPlan plan(const Program& /*program*/, const Limits& /*limits*/) const override { return {}; }

 private:
  std::unique_ptr<Executor> create(const Program& program, const Limits& limits, const Progress&) const override {
    return std::make_unique<TamperedExecutor>(*this, program, limits, tampering_);
  }

  Tampering tampering_;
  std::vector<Route> routes_;
};

Suite tampered_suite(const Tampering& tampering) {
  return make_suite("tampered", [&](const BackendOptions&) { return std::make_unique<TamperedBackend>(tampering); });
}

Outcome run_tampered(std::string_view name, const Tampering& tampering) {
  const Suite suite = tampered_suite(tampering);
  const auto test = std::ranges::find(suite.cases, name, &Case::name);
  REQUIRE(test != suite.cases.end());
  return run(suite, *test);
}

Tampering changing_output(int rows, const std::function<void(std::span<float> values, int cols)>& change) {
  return {.read = [=](Tensor tensor, int batch_rows, std::vector<float>& values) {
    if (tensor.id == 1 && batch_rows == rows) change(values, tensor.cols);
  }};
}

TEST_CASE("bfloat16 operands pass, and use a fair share of the bounds") {
  const Suite suite = tampered_suite({});
  for (const Case& test : suite.cases) {
    if (test.program.ops.size() > 1 || test.judge == Judge::kInvariance || test.name.starts_with("embed")) continue;
    const Outcome outcome = run(suite, test);
    INFO(fmt::format("{}: {}", test.name, fmt::join(outcome.messages, "\n")));
    CHECK(outcome.passed());
    // MXFP4's weights are two bits of mantissa times a power of two, so bfloat16 holds them exactly too.
    const auto is = [&](std::string_view format) { return test.name.find(format) != std::string::npos; };
    const bool exact = test.judge == Judge::kOneHot && (is("/bf16/") || is("/mxfp4/"));
    CHECK((exact ? outcome.bound_used == 0 : outcome.bound_used > 0.05));
  }
}

TEST_CASE("one wrong weight fails") {
  const auto largest = [](std::vector<float>& weights) { return std::max_element(weights.end() - 99, weights.end()); };
  const Tampering slightly{.weights = [&](auto& weights) { *largest(weights) *= 1.02F; }};
  CHECK(run_tampered("linear/one-hot/gqh4/decode", slightly).failed == Checks{"value"});
  const Tampering by_a_third{.weights = [&](auto& weights) { *largest(weights) *= 0.67F; }};
  CHECK(run_tampered("linear/widths/gqh4/prompt", by_a_third).failed == Checks{"value"});
}

TEST_CASE("a small weight that comes out as zero is named as such") {
  const auto flush = [](std::vector<float>& weights) {
    *std::ranges::min_element(weights, {}, [](float weight) { return weight == 0 ? 1 : std::abs(weight); }) = 0;
  };
  CHECK(run_tampered("linear/grid-11/gqh4/prompt", {.weights = flush}).failed.contains("zero"));
}

TEST_CASE("one token that is wrong by a tenth fails, however small it is beside the others") {
  const Tampering tampering = changing_output(61, [](std::span<float> values, int cols) {
    for (float& value : values.subspan(6 * cols, cols)) value *= 1.1F;
  });
  const Outcome outcome = run_tampered("linear/outliers/q4_k/decode", tampering);
  CHECK(outcome.failed == Checks{"value"});
  REQUIRE(outcome.messages.size() == 1);
  CHECK(outcome.messages[0].starts_with("step 1 (61 decode rows; linear): tensor 1 (61 × 48) has "));
  CHECK(outcome.messages[0].find("wrong values in rows 6, columns") != std::string::npos);
}

TEST_CASE("an unwritten output, a store beyond the batch and a changed input fail") {
  const auto failed = [](const Tampering& tampering) {
    return run_tampered("linear/add/q8_0/decode", tampering).failed;
  };
  CHECK(failed(changing_output(7, [](auto values, int cols) { values[7 * cols - 1] = NAN; })) == Checks{"value"});
  CHECK(failed(changing_output(61, [](auto values, int cols) { values[61 * cols] += 0.01F; })) == Checks{"guard"});
  CHECK(failed({.read = [](Tensor tensor, int, auto& values) { values[3] *= tensor.id == 0 ? 2 : 1; }}) ==
        Checks{"input"});
}

TEST_CASE("a last bit that depends on the width fails the invariance cases alone") {
  const Tampering tampering =
      changing_output(33, [](auto values, int) { values[2] = std::nextafter(values[2], 9.0F); });
  CHECK(run_tampered("invariance/linear/gqh3/decode", tampering).failed == Checks{"value"});
  CHECK(run_tampered("linear/widths/gqh3/decode", tampering).passed());
}

TEST_CASE("forgetting one pending row or one page fails") {
  SequenceState forgetful;
  const auto with_state = [&](const std::function<void()>& change) {
    return Tampering{.batch = [&forgetful, change](Batch& batch) {
      forgetful = *batch.spans[0].sequence;
      if (batch.kind == RowKind::kDecode) change();
      batch.spans[0].sequence = &forgetful;
    }};
  };
  const Tampering row = with_state([&] { forgetful.pending -= forgetful.pending == 7; });
  CHECK(run_tampered("deltanet/2x6/commit", row).failed == Checks{"value"});
  const Tampering page = with_state([&] { forgetful.pages[9] = forgetful.pages[8]; });
  CHECK(run_tampered("attention/1x1x64/depth-2048", page).failed == Checks{"value"});
}

TEST_CASE("each part of the sampling rule decides some token") {
  const std::pair<std::string_view, void (*)(Sampling&)> changes[] = {
      {"temperature", [](Sampling& rule) { rule.temperature *= 1.1F; }},
      {"top-k", [](Sampling& rule) { --rule.top_k; }},
      {"wide-top-k", [](Sampling& rule) { rule.top_k = 0; }},
      {"top-p", [](Sampling& rule) { rule.top_p += 0.05F; }},
      {"wide-top-p", [](Sampling& rule) { rule.top_p -= 0.05F; }},
      {"min-p", [](Sampling& rule) { rule.min_p *= 1.2F; }},
      {"repetition", [](Sampling& rule) { rule.repetition_from = 0; }},
      {"presence", [](Sampling& rule) { ++rule.generated_from; }},
      {"presence", [](Sampling& rule) { rule.frequency_penalty = 0; }},
  };
  for (const auto& [name, change] : changes) {
    const std::string test = fmt::format("sample/{}", name);
    INFO(test);
    const Tampering tampering{.batch = [change = change](Batch& batch) {
      for (Span& span : batch.spans) change(span.sampling);
    }};
    CHECK(run_tampered(test, tampering).failed == Checks{"token"});
  }
}

TEST_CASE("the noise and each filter decide some draft") {
  for (const auto change : {+[](Sampling& rule) { ++rule.seed; }, +[](Sampling& rule) { rule.top_k = 0; },
                            +[](Sampling& rule) { rule.top_p = 1; }}) {
    const Tampering tampering{.batch = [change](Batch& batch) {
      for (Span& span : batch.spans) change(span.sampling);
    }};
    CHECK(run_tampered("propose/rows", tampering).failed.contains("token"));
  }
}

TEST_CASE("a fallback to another route fails, and so does an exception") {
  const Route fallback{"linear", "linear.fallback", Rounding::kFloat32, Rounding::kFloat32};
  CHECK(
      run_tampered("linear/one-row/decode", {.records = [&](auto& records) { records[0].route = &fallback; }}).failed ==
      Checks{"route"});
  CHECK(run_tampered("tap", {.batch = [](Batch&) { throw DeviceError("lost"); }}).failed == Checks{"error"});
}

TEST_CASE("a route without a case and a threshold that the suite does not know are gaps") {
  CHECK(find_gaps(tampered_suite({})) == std::vector<std::string>{"route linear.wide has no case"});
  CHECK(
      find_gaps(tampered_suite({.threshold = 100})) ==
      std::vector<std::string>{"the threshold of linear after 100 prompt rows is not in selftest/expected_routes.cpp"});
}

}  // namespace
}  // namespace nibble::selftest
