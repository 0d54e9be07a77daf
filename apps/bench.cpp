#include <fmt/base.h>

#include <cstdio>

#include "api/options.h"
#include "api/start_engine.h"
#include "bench/steps.h"
#include "commands.h"
#include "core/stopwatch.h"
#include "flags.h"

namespace nibble {
namespace {

constexpr int kMaxTokens = 1 << 24;
constexpr int kMaxRepetitions = 10000;

struct BenchFlags {
  std::string model;
  StepTests tests;
  bool json = false;
  SamplingOptions sampling;
  SessionOptions session;
};

void print_row(std::FILE* stream, const StepResult& result) {
  fmt::print(stream, "{:<8}{:>8}{:>9}{:>12.3f}{:>12.1f}\n", result.test, result.tokens, result.depth, result.ms,
             result.tokens_per_second);
  std::fflush(stream);
}

void print_json(const std::vector<StepResult>& results) {
  for (const StepResult& result : results) {
    fmt::print(R"({}{{"test": "{}", "tokens": {}, "depth": {}, "ms": {}, "tokens_per_second": {}}})",
               &result == &results.front() ? "[" : ",\n ", result.test, result.tokens, result.depth, result.ms,
               result.tokens_per_second);
  }
  fmt::print("]\n");
}

void bench(BenchFlags& flags) {
  StepTests& tests = flags.tests;
  Census census;
  EngineOptions options = engine_options(flags.session, progress_bar(), &census);
  tests.rounds = options.draft.kind != DraftKind::kNone;
  if (!tests.rounds && tests.prompts.empty() && tests.decode == 0 && tests.verifies.empty()) {
    tests.prompts = {512};
    tests.decode = 128;
  }
  options.capacity = tests.capacity(options.capacity);
  flags.sampling.seed = flags.sampling.seed.value_or(0);

  Stopwatch stopwatch;
  const auto model = open_model(flags.model, progress_bar());
  tests.sampling = resolve_sampling(flags.sampling, model->default_sampling());
  if (tests.rounds) options.warn = {};  // Nothing predicts a random text.
  Engine engine = start_engine(*model, options, flags.session.log, progress_bar());
  fmt::print(stderr, "ready in {:.2f} s\n", stopwatch.lap_ms() / 1000);

  std::FILE* table = flags.json ? stderr : stdout;
  fmt::print(table, "{:<8}{:>8}{:>9}{:>12}{:>12}\n", "test", "tokens", "depth", "ms", "tok/s");
  std::vector<StepResult> results;
  measure_steps(engine, tests, [&](const StepResult& result) { print_row(table, results.emplace_back(result)); });
  if (flags.json) print_json(results);
  if (flags.session.census) fmt::print(stderr, "\n{}", census.table());
}

}  // namespace

CLI::App& add_bench_command(CLI::App& app) {
  const auto flags = std::make_shared<BenchFlags>();
  CLI::App& command = *app.add_subcommand("bench", "Time whole steps of a model");
  const auto add_list = [&](const char* name, std::vector<int>& values, int least, int most, const char* description) {
    command.add_option(name, values, description)
        ->delimiter(',')
        ->allow_extra_args(false)
        ->check(CLI::Range(least, most));
  };
  StepTests& tests = flags->tests;
  add_model_argument(command, flags->model);
  add_list("--prompt", tests.prompts, 1, kMaxTokens, "Time prompts of these lengths");
  command.add_option("--decode", tests.decode, "Time the generation of so many tokens")
      ->check(CLI::Range(0, kMaxTokens));
  add_list("--verify", tests.verifies, 1, kMaxDecodeRows, "Time verifications of so many tokens at once");
  add_list("--depth", tests.depths, 0, kMaxTokens, "Run every test after contexts of these lengths");
  command.add_option("--repetitions", tests.repetitions, "Timed runs of each prompt, verification and round")
      ->check(CLI::Range(1, kMaxRepetitions))
      ->capture_default_str();
  command.add_flag("--json", flags->json, "Print the results as a JSON array");
  add_session_flags(command, flags->session);
  flags->session.draft = "none";
  add_census_flag(command, flags->session);
  add_sampling_flags(command, flags->sampling);
  command.callback([flags, &command] {
    if (!command.get_subcommands().empty()) return;
    if (flags->model.empty()) throw CLI::RequiredError("MODEL");
    bench(*flags);
  });
  return command;
}

}  // namespace nibble
