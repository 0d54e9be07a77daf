#include <doctest/doctest.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <numbers>
#include <thread>

#include "backends/cpu/backend.h"
#include "bench/ops.h"
#include "bench/statistics.h"
#include "bench/steps.h"
#include "core/random.h"
#include "models/tiny_model.h"
#include "ops/census.h"
#include "selftest/ingredients.h"

namespace nibble {
namespace {

// A machine whose speed drifts, whose processes differ steadily, and whose readings jitter and sometimes stall.
struct Machine {
  double jitter = 0;
  double process_spread = 0;
  double stalls = 0;  // The share of readings.
  double drift = 0;   // From one reading to the next.

  Summary compare(double slowdown, uint64_t seed) const {
    uint64_t counter = 0;
    const auto draw = [&] { return uniform(random_bits(seed, counter++)); };
    const auto gaussian = [&] {
      const double radius = std::sqrt(-2 * std::log(draw()));
      return radius * std::cos(2 * std::numbers::pi * draw());
    };
    std::vector<double> speeds = {1, 1, 1 + slowdown};
    for (double& speed : speeds) speed *= std::exp(process_spread * gaussian());
    const std::vector<std::vector<int>> orders = balanced_orders(3);
    std::vector<std::vector<double>> ms(12, std::vector<double>(3));
    double level = 5;
    for (size_t pass = 0; pass < ms.size(); ++pass) {
      for (const int arm : orders[pass % orders.size()]) {
        ms[pass][arm] = (level *= 1 + drift) * speeds[arm] * std::exp(jitter * gaussian());
        if (draw() < stalls) ms[pass][arm] *= 1.3;
      }
    }
    return summarise(ms, 0.005);
  }

  double share(Verdict verdict, double slowdown) const {
    constexpr int kTrials = 1000;
    int count = 0;
    for (int seed = 0; seed < kTrials; ++seed) count += compare(slowdown, seed).arms[2].verdict == verdict;
    return static_cast<double>(count) / kTrials;
  }
};

constexpr Machine kQuiet{0.004, 0.002, 0.02, 0.001};

TEST_CASE("a build compared with itself seldom differs") {
  for (const Machine& machine : {kQuiet, Machine{0.05}, Machine{0.1, 0.01, 0.2}, Machine{.drift = 0.02}}) {
    CHECK(machine.share(Verdict::kNoResult, 0) >= 0.95);
  }
}

TEST_CASE("a change of 3% is found on a quiet machine, and is no result on a loud one") {
  CHECK(kQuiet.share(Verdict::kSlower, 0.03) >= 0.95);
  CHECK(kQuiet.share(Verdict::kFaster, -0.03) >= 0.95);
  CHECK(Machine{0.2}.share(Verdict::kNoResult, 0.03) >= 0.9);
}

TEST_CASE("a pass whose null arm disagrees is dropped, and too few passes give no result") {
  std::vector<std::vector<double>> ms(7, {2, 2, 3});
  ms[4] = {2, 2.1, 9};
  const Summary summary = summarise(ms, 0.005);
  CHECK(summary.dropped == std::vector{4});
  CHECK(summary.arms[2].range_ms.high == 3);
  CHECK(summary.arms[2].change == 0.5);
  CHECK(summary.arms[2].verdict == Verdict::kSlower);
  ms.pop_back();
  CHECK(summarise(ms, 0.005).arms[2].verdict == Verdict::kNoResult);
}

TEST_CASE("a steady difference no larger than that of the null arm is no result") {
  CHECK(summarise(std::vector(12, std::vector{1.0, 1.02, 1.04}), 0.005).arms[2].verdict == Verdict::kNoResult);
  CHECK(summarise(std::vector(12, std::vector{1.0, 1.0, 1.004}), 0.005).arms[2].verdict == Verdict::kNoResult);
}

TEST_CASE("the median's interval has the ranks of the sign test") {
  for (const auto& [count, rank] :
       std::map<int, int>{{5, 0}, {6, 1}, {9, 2}, {12, 3}, {20, 6}, {100, 40}, {5000, 2431}}) {
    std::vector<double> values(count);
    for (int i = 0; i < count; ++i) values[i] = count - i;
    const Interval interval = median_interval(values).value_or(Interval{0, count + 1.0});
    CHECK(interval.low == rank);
    CHECK(interval.high == count + 1 - rank);
  }
}

TEST_CASE("each arm takes each place and follows each other arm equally often") {
  for (int arms = 3; arms <= 8; ++arms) {
    std::map<std::pair<int, int>, int> places;
    std::map<std::pair<int, int>, int> neighbours;
    for (const std::vector<int>& order : balanced_orders(arms)) {
      for (int place = 0; place < arms; ++place) ++places[{order[place], place}];
      for (int place = 1; place < arms; ++place) ++neighbours[{order[place - 1], order[place]}];
    }
    CHECK(std::ssize(places) == arms * arms);
    CHECK(std::ssize(neighbours) == arms * (arms - 1));
    for (const auto& counts : {places, neighbours}) {
      CHECK(std::ranges::all_of(counts, [&](const auto& entry) { return entry.second == 1 + arms % 2; }));
    }
  }
}

TEST_CASE("cliffs and misplaced thresholds are flagged, but neither steady growth nor noise is") {
  const auto timing = [](int rows, double ms, double spread = 0.01) {
    return OpTiming{rows, "wide", ms, ms * (1 - spread), ms * (1 + spread)};
  };
  std::vector<OpPoint> points = {{timing(8, 1)},    {timing(9, 1.8)},       {timing(16, 1.5)},
                                 {timing(32, 3.0)}, {timing(33, 4.4, 0.3)}, {timing(64, 4.2)}};
  points[2].others = {timing(16, 1.2)};
  points[3].others = {timing(32, 2.95)};
  flag_points(points);
  using Flags = std::vector<std::string>;
  CHECK(points[1].flags == Flags{"20% slower than 16 rows", "cliff: 80% slower than 8 rows"});
  CHECK(points[2].flags == Flags{"threshold: 25% slower than wide"});
  for (const int index : {0, 3, 4, 5}) CHECK(points[index].flags.empty());
}

TEST_CASE("the census joins equal operators and keeps widths and routes apart") {
  Program program;
  const Tensor in = program.tensor(256, true);
  for (int layer = 0; layer < 2; ++layer) {
    selftest::add_linear(program, in, {{Format::kGqh3, 32}, {Format::kQ8_0, 32}}, Linear::Epilogue::kSwiGlu);
  }
  const auto executor = make_cpu_backend({.threads = 1, .timed = true})->load(program, {1, 1, 4, 0, 4, 4, 4});
  const SequenceState sequence{.pages = {0}};
  Census census;
  for (const int rows : {1, 4, 1, 1}) {
    executor->submit({RowKind::kDecode, {{&sequence, rows, rows}}, std::vector<int32_t>(rows)});
    executor->collect();
    census.add(program, RowKind::kDecode, executor->records());
  }
  std::map<std::pair<int, std::string>, int64_t> calls;
  for (const Census::Line& line : census.lines()) {
    CHECK(line.op == "swiglu 64x256 gqh3+q8_0");
    CHECK(line.ms > 0);
    calls[{line.rows, line.route}] = line.calls;
  }
  CHECK(calls == decltype(calls){{{1, "linear.stream8"}, 6}, {{4, "linear.tile8"}, 2}});
}

TEST_CASE("a drafted token costs its share of a round, although most arrive in no time") {
  const Model model(random_checkpoint(tiny_metadata("llama"), Format::kQ8_0));
  const StepTests tests{.decode = 64, .sampling = {.presence_penalty = -100}};  // The answer repeats one token.
  int passes = 0;
  const auto slow_down = [&](const Program&, RowKind, std::span<const OpRecord>) {
    ++passes;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  };
  Engine engine(model, {.device = Device::kCpu,
                        .backend = {.threads = 1},
                        .capacity = tests.capacity({}),
                        .draft = {.kind = DraftKind::kNgram, .fixed = true},
                        .observer = slow_down});
  double ms = 0;
  measure_steps(engine, tests, [&](const StepResult& result) { ms = result.ms; });
  REQUIRE(passes < tests.decode / 2);
  CHECK(ms * tests.decode >= tests.decode / kMaxBlockSize - 1);  // So many rounds at least, of over 1 ms each.
}

}  // namespace
}  // namespace nibble
