// The self-test suite on each vector target, and what it does not ask: thread counts, odd sizes and allocation.
#include "backends/cpu/backend.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "backends/reference/backend.h"
#include "core/error.h"
#include "formats/gqh.h"
#include "formats/random.h"
#include "selftest/suite.h"

namespace {
std::atomic<int64_t> allocations = 0;
}  // namespace

[[gnu::noinline]] void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(std::max<size_t>(bytes, 1))) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace nibble {
namespace {

using enum Linear::Epilogue;

SharedWeight weight(Format format, int rows, int cols, uint8_t grid = 3) {
  const float rms = 1 / std::sqrt(static_cast<float>(cols));
  return std::make_shared<const Weight>(resident("w", random_matrix(format, rows, cols, rms, rows + cols, grid)));
}

std::vector<float> gaussian(int count) { return decode(random_matrix(Format::kF32, 1, count, 1, count)); }

bool same_bits(const std::vector<float>& a, const std::vector<float>& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

// Every operator, with sizes that fill no vector, block, strip or panel.
class OddModel {
 public:
  static constexpr int kVocabulary = 301;
  static constexpr Limits kLimits = {
      .slots = 2, .pages = 12, .context = 384, .prompt_rows = 300, .decode_rows = 8, .verify_rows = 5, .outputs = 300};

  explicit OddModel(const Backend& backend) {
    const auto norm = [](int size) { return Norm{gaussian(size), 1e-6F}; };
    const SharedWeight table = weight(Format::kQ8_0, kVocabulary, 96);
    const Tensor stream = program_.tensor(96);
    const Tensor recurrent = program_.tensor(2 * 2 * 21 + 2 * 6 * 75 + 2 * 6);
    const Tensor recalled = program_.tensor(6 * 75);
    const Tensor heads = program_.tensor((2 * 6 + 2 * 2) * 82);
    const Tensor attended = program_.tensor(6 * 82);
    const Tensor gated = program_.tensor(77);
    const Tensor selected = program_.tensor(96);
    logits_ = program_.tensor(kVocabulary, /*visible=*/true);
    program_.ops = {
        Embed{table, stream},
        Linear{stream,
               norm(96),
               {weight(Format::kQ4_0, recurrent.cols - 7, 96), weight(Format::kF32, 7, 96)},
               {},
               kStore,
               recurrent},
        DeltaNet{recurrent, 2, 6, 21, 75, gaussian(4 * (2 * 2 * 21 + 6 * 75)), std::vector(6, -0.2F), gaussian(6),
                 norm(75), recalled},
        Linear{recalled, {}, {weight(Format::kBf16, 96, recalled.cols)}, {}, kAdd, stream},
        Linear{stream, norm(96), {weight(Format::kIq4Nl, heads.cols, 96)}, gaussian(heads.cols), kStore, heads},
        Attention{heads, 6, 2, 82, true, norm(82), norm(82), {{1, 0.1F, 0.01F}}, attended},
        Linear{attended, {}, {weight(Format::kFp8, 96, attended.cols)}, {}, kAdd, stream},
        Linear{stream, norm(96), {weight(Format::kF16, 77, 96), weight(Format::kQ8_0, 77, 96)}, {}, kSwiGlu, gated},
        Linear{gated, {}, {weight(Format::kF32, 96, 77)}, {}, kAdd, stream},
        Select{stream, selected},
        Linear{selected, norm(96), {table}, {}, kStore, logits_},
        Sample{logits_, kVocabulary}};
    executor_ = backend.load(program_, kLimits);
  }

  // The logits of a prompt, of two partly kept verifications and of a further prompt, for two sequences.
  std::vector<float> run() {
    SequenceState first = {.slot = 1, .pages = {5, 1, 7, 3, 9, 11}};
    SequenceState second = {.slot = 0, .pages = {2, 0}};
    const Sampling sampling = {.temperature = 1, .top_k = 40, .top_p = 0.9F, .presence_penalty = 1};
    std::vector<float> logits;
    for (const auto& [kind, rows, kept] : {std::tuple(RowKind::kPrompt, 290, 290),
                                           {RowKind::kDecode, 5, 2},
                                           {RowKind::kDecode, 4, 4},
                                           {RowKind::kPrompt, 40, 40}}) {
      Batch batch = {kind, {{&first, rows, rows, sampling}, {&second, 3, 3}}, std::vector<int32_t>(rows + 3)};
      std::iota(batch.tokens.begin(), batch.tokens.end(), 1);
      const int64_t before = allocations;
      executor_->submit(batch);
      allocations_ += allocations - before;
      executor_->collect();
      std::ranges::copy(executor_->read(logits_, batch.rows()), std::back_inserter(logits));
      first.commit(kind, kept);
      second.commit(kind, 3);
    }
    return logits;
  }

  int64_t allocations_while_running() const { return allocations_; }

 private:
  Program program_;
  Tensor logits_;
  std::unique_ptr<Executor> executor_;
  int64_t allocations_ = 0;
};

// The relative error of each row, ascending.
std::vector<double> row_errors(const std::vector<float>& actual, const std::vector<float>& expected) {
  std::vector<double> errors;
  for (size_t row = 0; row < expected.size(); row += OddModel::kVocabulary) {
    double error = 0;
    double size = 0;
    for (size_t i = row; i < row + OddModel::kVocabulary; ++i) {
      error += std::pow(actual[i] - expected[i], 2);
      size += std::pow(expected[i], 2);
    }
    errors.push_back(std::isnan(error) ? INFINITY : std::sqrt(error / size));
  }
  std::ranges::sort(errors);
  return errors;
}

TEST_CASE("every target passes the self-test suite") {
  for (const std::string_view target : cpu_targets()) {
    MESSAGE(std::string(target));
    const auto suite =
        selftest::make_suite("cpu", [&](const auto& options) { return make_cpu_backend(options, target); });
    for (const selftest::Case& test : suite.cases) {
      const selftest::Outcome outcome = selftest::run(suite, test);
      CHECK_MESSAGE(outcome.passed(), std::string(target), ": ", test.name, ": ", outcome.messages.front());
    }
  }
}

TEST_CASE("odd sizes match the reference, whatever the threads, and nothing is allocated") {
  const std::vector<float> expected = OddModel(*make_reference_backend({})).run();
  for (const std::string_view target : cpu_targets()) {
    for (const Activations activations : {Activations::k16, Activations::kAuto}) {
      INFO(std::string(target), ", activations ", static_cast<int>(activations));
      const auto alone = OddModel(*make_cpu_backend({.threads = 1, .activations = activations}, target)).run();
      // Ten times the rounding of the float16 cache, or of int8 inputs. Those are rounded four times before and between
      // the mixers, which amplify the error of a few rows, so there the median row is judged.
      const std::vector<double> errors = row_errors(alone, expected);
      CHECK((activations == Activations::k16 ? errors.back() / 0x1p-11 : errors[errors.size() / 2] * 254) < 10);
      OddModel crowded(*make_cpu_backend({.threads = 13, .activations = activations}, target));
      CHECK(same_bits(crowded.run(), alone));
      CHECK(crowded.allocations_while_running() == 0);
    }
  }
}

TEST_CASE("packing loses no bit of any format") {
  constexpr int kRows = 37;
  for (const std::string_view target : cpu_targets()) {
    for (const FormatInfo& format : all_formats()) {
      INFO(std::string(target), " ", std::string(format.name));
      Matrix matrix = weight(format.format, kRows, 512 + format.block_weights)->load();
      if (format.format == Format::kFp8) matrix.row_scales = gaussian(kRows);
      matrix.header.divides = format.format == Format::kNvfp4;
      Program program;
      const Tensor out = program.tensor(static_cast<int>(matrix.cols), /*visible=*/true);
      program.ops = {Embed{std::make_shared<const Weight>(resident("table", matrix)), out}};

      const auto executor = make_cpu_backend({}, target)->load(program, {.pages = 1, .context = 64, .prompt_rows = 64});
      const SequenceState sequence = {.pages = {0}};
      Batch batch = {RowKind::kPrompt, {{&sequence, kRows}}, std::vector<int32_t>(kRows)};
      std::iota(batch.tokens.begin(), batch.tokens.end(), 0);
      executor->submit(batch);
      CHECK(same_bits(executor->read(out, kRows), decode(matrix)));
    }
  }
}

TEST_CASE("the range guard keeps exactly the grids wider than 127 to 1 from int8") {
  const auto backend = make_cpu_backend({.forced_route = "linear.tile8"});
  for (const Format format : {Format::kGqh4, Format::kGqh3, Format::kGqh2H}) {
    for (int grid = 0; grid < kGqhGrids; ++grid) {
      const Linear op = {.segments = {weight(format, 1, 256, grid)}};
      const bool guarded = format == Format::kGqh4 && grid >= 8;
      CHECK(backend->route(op, RowKind::kDecode, 1).name == (guarded ? "linear.float" : "linear.tile8"));
    }
  }
}

TEST_CASE("a tied matrix is planned once, at about the size it has in a file") {
  Program program;
  const SharedWeight table = weight(Format::kGqh4, 256, 512);
  const Tensor stream = program.tensor(512);
  program.ops = {Embed{table, stream}, Linear{.in = stream, .segments = {table}, .out = program.tensor(256)}};
  CHECK(make_cpu_backend({})->plan(program, {}).weight_bytes == table->bytes() / 137 * 138);
}

TEST_CASE("what the back end cannot do is refused by name") {
  const auto refuses = [](const BackendOptions& options, const char* cause) {
    CHECK_THROWS_WITH_AS(make_cpu_backend(options), doctest::Contains(cause), InvalidInput);
  };
  refuses({.kv_bits = 8}, "8-bit KV cache");
  refuses({.activations = Activations::k4}, "4-bit activations");
  refuses({.forced_route = "linear.quick"}, "linear.quick");
  refuses({.threads = -1}, "-1 threads");
  refuses({.threads = 100000}, "100000 threads");
  CHECK_THROWS_WITH_AS(make_cpu_backend({}, "MMX"), doctest::Contains("MMX"), InvalidInput);
}

}  // namespace
}  // namespace nibble
