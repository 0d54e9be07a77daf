#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <set>

#include "api/hub_options.h"
#include "api/options.h"
#include "commands.h"
#include "core/error.h"
#include "core/faults.h"
#include "core/stopwatch.h"
#include "engine/device.h"
#include "selftest/suite.h"

namespace nibble {
namespace {

using selftest::Case;
using selftest::Outcome;
using selftest::Suite;

struct Options {
  std::vector<std::string> devices;
  std::vector<std::string> filters;
  std::string card;
  int threads = 0;
  bool quick = false;
  bool list = false;
  bool json = false;
  bool verbose = false;

  bool selects(const Case& test) const {
    const auto matches = [&](const std::string& filter) { return test.name.find(filter) != std::string::npos; };
    return (test.quick || !quick) && (filters.empty() || std::ranges::any_of(filters, matches));
  }
};

using Json = nlohmann::ordered_json;

Json to_json(const selftest::Use& use, const Program& program) {
  Json json = {{"op", op_name(*use.op)}, {"kind", kind_name(use.kind)},      {"route", use.route},
               {"widths", use.widths},   {"at_threshold", use.at_threshold}, {"matrices", Json::array()}};
  const auto add = [&](const SharedWeight& weight) {
    json["matrices"].push_back(
        {{"format", info(weight->format).name}, {"rows", weight->rows()}, {"cols", weight->cols()}});
    if (has_grid(weight->format)) json["matrices"].back()["grid"] = weight->load().header.grid;
  };
  if (const auto* embed = std::get_if<Embed>(use.op)) add(embed->table);
  if (const auto* linear = std::get_if<Linear>(use.op)) {
    constexpr const char* kEpilogues[] = {"store", "add", "swiglu"};
    std::ranges::for_each(linear->segments, add);
    json.update({{"epilogue", kEpilogues[static_cast<int>(linear->epilogue)]},
                 {"bias", !linear->bias.empty()},
                 {"visible", program.tensors[linear->out.id].visible}});
  }
  if (const auto* net = std::get_if<DeltaNet>(use.op)) json["heads"] = {net->key_heads, net->value_heads};
  return json;
}

Json to_json(const Suite& suite, const Case& test) {
  constexpr const char* kJudges[] = {"float64", "one-hot", "reference", "invariance"};
  Json json = {{"device", suite.backend}, {"name", test.name}, {"judge", kJudges[static_cast<int>(test.judge)]}};
  json["variant"] = test.variant;
  for (const selftest::Use& use : uses(suite, test)) json["uses"].push_back(to_json(use, test.program));
  return json;
}

class Tester {
 public:
  explicit Tester(const Options& options) : options_(options) {}

  void test(const std::string& device) {
    const Suite suite = selftest::make_suite(device, [&](BackendOptions backend) {
      backend.threads = options_.threads;
      backend.card = options_.card;
      return make_backend(device_named(device), backend);
    });
    fmt::print(stderr, "{}: {}\n", device, suite.cases.front().backend->device().description);
    Stopwatch stopwatch;
    const int cases_before = cases_;
    const int failures_before = failures_;
    // Before the cases, since a failure may leave the device unable to describe itself.
    const Verdicts verdicts = verdicts_on(*suite.cases.front().backend, verdict_folder_from_environment());
    std::set<std::string> failed;
    for (const Case& test : suite.cases) {
      if (!options_.selects(test)) continue;
      if (options_.list) {
        list(suite, test);
      } else if (!run(suite, test)) {
        failed.insert(test.variant);
      }
    }
    if (options_.list) return;
    record_verdicts(suite, failed, verdicts);
    if (options_.filters.empty()) {
      for (const std::string& gap : selftest::find_gaps(suite)) {
        report({{"device", device}, {"name", "coverage"}}, {.failed = {"coverage"}, .messages = {gap}}, 0);
      }
    }
    fmt::print(options_.json ? stderr : stdout, "{}: {} passed and {} failed in {:.1f} s\n", device,
               cases_ - cases_before - (failures_ - failures_before), failures_ - failures_before,
               stopwatch.lap_ms() / 1000);
  }

  void finish() const {
    if (cases_ == 0) throw InvalidInput("no case matches {}; see --list", fmt::join(options_.filters, " or "));
    if (options_.json) fmt::print("{}\n", results_.dump());
    if (failures_ > 0) throw Error("{} of {} cases failed", failures_, cases_);
  }

 private:
  void list(const Suite& suite, const Case& test) {
    ++cases_;
    results_.push_back(to_json(suite, test));
    if (!options_.json) fmt::print("{} {}\n", suite.backend, test.name);
  }

  // An unproven route's cases are the variant of its name. One failure disarms it, and only all of them can arm it.
  void record_verdicts(const Suite& suite, const std::set<std::string>& failed_variants,
                       const Verdicts& verdicts) const {
    for (const Route& route : suite.cases.front().backend->routes()) {
      const bool has_cases = std::ranges::count(suite.cases, route.name, &Case::variant) > 0;
      const bool passed = has_cases && !failed_variants.contains(std::string(route.name));
      const auto skipped = [&](const Case& test) { return test.variant == route.name && !options_.selects(test); };
      if (!route.unproven || (passed && std::ranges::any_of(suite.cases, skipped))) continue;
      verdicts.record(route.name, passed);
      fmt::print(stderr, "{} is {} for this build and card\n", route.name, passed ? "armed" : "not armed");
    }
  }

  bool run(const Suite& suite, const Case& test) {
    Stopwatch stopwatch;
    const Outcome outcome = selftest::run(suite, test);
    const double ms = stopwatch.lap_ms();
    report(to_json(suite, test), outcome, ms);
    return outcome.passed();
  }

  void report(const Json& test, const Outcome& outcome, double ms) {
    ++cases_;
    failures_ += !outcome.passed();
    results_.emplace_back(test).update({{"passed", outcome.passed()},
                                        {"failed", outcome.failed},
                                        {"messages", outcome.messages},
                                        {"routes", outcome.routes},
                                        {"bound_used", outcome.bound_used},
                                        {"ms", ms}});
    if (options_.json || (outcome.passed() && !options_.verbose)) return;
    fmt::print("{} {:<48} {:5.0f} ms {:4.0f}% of the bound  {}\n", outcome.passed() ? "ok  " : "FAIL",
               test["name"].get<std::string>(), ms, 100 * outcome.bound_used, fmt::join(outcome.routes, " "));
    for (const std::string& message : outcome.messages) fmt::print("       {}\n", message);
    std::fflush(stdout);  // A later case may hang or crash.
  }

  const Options& options_;
  Json results_ = Json::array();
  int cases_ = 0;
  int failures_ = 0;
};

}  // namespace

void add_selftest_command(CLI::App& app) {
  const auto options = std::make_shared<Options>();
  CLI::App* command = app.add_subcommand("selftest", "Check every kernel route of this machine's devices");
  command->add_option("filter", options->filters, "Run only the cases whose names contain one of these");
  command->add_option("--device", options->devices, "By default the CPU, and the GPU if there is one")
      ->transform(CLI::IsMember(kDeviceNames, CLI::ignore_case))
      ->delimiter(',')
      ->allow_extra_args(false);
  command->add_option("--threads", options->threads, "Of the cpu back end; by default all cores")
      ->check(CLI::PositiveNumber);
  command->add_option("--card", options->card, "Test the routes of this GPU instead, as in sm_86 or rtx3090");
  command->add_flag("--quick", options->quick, "A representative subset, as for a sanitizer");
  command->add_flag("--list", options->list, "Name the cases without running them");
  command->add_flag("--json", options->json, "Print an array with an object for each case");
  command->add_flag("-v,--verbose", options->verbose, "Show the cases that pass too");
#if NIBBLE_FAULTS
  command->add_option("--fault", injected_fault, "The fault to inject");
#endif
  command->callback([options] {
    if (options->devices.empty() && !options->card.empty()) options->devices = {"cuda"};
    if (options->devices.empty())
      options->devices = has_gpu() ? std::vector<std::string>{"cpu", "cuda"} : std::vector<std::string>{"cpu"};
    Tester tester(*options);
    for (const std::string& device : options->devices) tester.test(device == "auto" ? automatic_device() : device);
    tester.finish();
  });
}

}  // namespace nibble
