#include "bench/steps.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "bench/statistics.h"
#include "core/error.h"
#include "core/stopwatch.h"
#include "engine/generate.h"

namespace nibble {
namespace {

// Untimed runs, in which the driver loads kernels and the system maps pages.
constexpr int kWarmPrompts = 1;
constexpr int kWarmSteps = 3;

// Half a verification is kept, so that the next one has recurrent updates to replay, as in speculative decoding.
int kept_rows(int rows) { return ceil_div(rows, 2); }

double median_after(int warm_up, const std::vector<double>& ms) { return median({ms.begin() + warm_up, ms.end()}); }

// Every test starts from a snapshot of one sequence, which is really prefilled to the depth.
class Bench {
 public:
  Bench(Engine& engine, const StepTests& tests) : engine_(engine), tests_(tests), base_(engine.start()) {}

  void deepen(int depth) {
    const std::vector<int32_t> tokens = text(depth);
    prefill(engine_, base_, std::span(tokens).subspan(base_.length()));
  }

  double prompt_ms(int tokens) {
    const Request request{.prompt = text(base_.length() + tokens), .sampling = tests_.sampling, .max_tokens = 1};
    std::vector<double> ms;
    for (int run = 0; run < kWarmPrompts + tests_.repetitions; ++run) {
      Sequence sequence = engine_.fork(base_);
      ms.push_back(generate(engine_, sequence, request).prompt_ms);
    }
    return median_after(kWarmPrompts, ms);
  }

  double decode_ms(int tokens) {
    const Request request{
        .prompt = text(base_.length() + 1), .sampling = tests_.sampling, .max_tokens = 1 + kWarmSteps + tokens};
    Sequence sequence = engine_.fork(base_);
    const std::vector<double> ms = generate(engine_, sequence, request).step_ms;
    if (engine_.draft_shape().kind == DraftKind::kNone) return median_after(kWarmSteps, ms);
    // With a drafter the steps differ by design, and only their mean says anything.
    return std::reduce(ms.begin() + kWarmSteps, ms.end()) / tokens;
  }

  double verify_ms(int rows) {
    Sequence sequence = engine_.fork(base_);
    std::vector<double> ms;
    for (int run = 0; run < kWarmSteps + tests_.repetitions; ++run) {
      const std::vector<int32_t> drafted = text(sequence.length() + rows);
      const auto block = std::span(drafted).last(rows);
      Stopwatch stopwatch;
      engine_.submit_decode(sequence, block, tests_.sampling);
      engine_.collect();
      sequence.keep(block.first(kept_rows(rows)));
      ms.push_back(stopwatch.lap_ms());
    }
    return median_after(kWarmSteps, ms);
  }

  // Keeps half of each block, whatever the model thinks of it.
  double round_ms(int rows) {
    Sequence sequence = engine_.fork(base_);
    const std::vector<int32_t> start = text(base_.length() + 2);
    prefill(engine_, sequence, std::span(start).last(2).first(1));
    Decoding decoding(sequence, tests_.sampling, start.back());
    std::vector<double> ms;
    for (int run = 0; run < kWarmSteps + tests_.repetitions; ++run) {
      Stopwatch stopwatch;
      Round round(engine_, std::array{&decoding}, /*fixed=*/true);
      decoding.tokens.resize(rows);  // A random text has nothing to copy.
      round.verify();
      round.finish();
      decoding.emitted.resize(kept_rows(rows));
      decoding.keep(kept_rows(rows));
      ms.push_back(stopwatch.lap_ms());
    }
    return median_after(kWarmSteps, ms);
  }

 private:
  // The start of one endless random text.
  std::vector<int32_t> text(int length) const {
    std::vector<int32_t> tokens(length);
    for (int at = 0; at < length; ++at) tokens[at] = static_cast<int32_t>(random_bits(0, at) % engine_.vocabulary());
    return tokens;
  }

  Engine& engine_;
  const StepTests& tests_;
  Sequence base_;
};

}  // namespace

Capacity StepTests::capacity(Capacity requested) const {
  int longest = decode > 0 ? 1 + kWarmSteps + decode : 0;
  for (const int tokens : prompts) longest = std::max(longest, tokens);
  for (const int rows : verifies) {
    longest = std::max(longest, (kWarmSteps + repetitions - 1) * kept_rows(rows) + rows);
    requested.verify_rows = std::max(requested.verify_rows, rows);
  }
  if (rounds) longest = std::max(longest, 1 + (kWarmSteps + repetitions + 1) * kept_rows(kMaxBlockSize));
  const int context = std::ranges::max(depths) + longest;
  if (requested.context == 0) requested.context = context;
  if (requested.context < context) {
    throw InvalidInput("these tests need a context of {} tokens, not {}", context, requested.context);
  }
  requested.sequences = 2;
  return requested;
}

void measure_steps(Engine& engine, const StepTests& tests, const std::function<void(const StepResult&)>& report) {
  std::vector<int> depths = tests.depths;
  std::ranges::sort(depths);
  Bench bench(engine, tests);
  for (const int depth : depths) {
    const auto add = [&](std::string_view test, int tokens, int tokens_timed, double ms) {
      report({test, tokens, depth, ms, 1000.0 * tokens_timed / ms});
    };
    bench.deepen(depth);
    for (const int tokens : tests.prompts) add("prompt", tokens, tokens, bench.prompt_ms(tokens));
    if (tests.decode > 0) add("decode", tests.decode, 1, bench.decode_ms(tests.decode));
    for (const int rows : tests.verifies) add("verify", rows, rows, bench.verify_ms(rows));
    const int block_size = engine.draft_shape().model_block_size();
    if (tests.rounds) add("round", block_size, kept_rows(block_size), bench.round_ms(block_size));
  }
}

}  // namespace nibble
