// `bench ops`, `bench compare`, and `bench arm`, which is one side of a comparison.
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <nlohmann/json.hpp>
#include <set>

#include "api/options.h"
#include "bench/compare.h"
#include "bench/ops.h"
#include "bench/statistics.h"
#include "bench/steps.h"
#include "commands.h"
#include "flags.h"
#include "io/file.h"
#include "progress_bar.h"

namespace nibble {
namespace {

constexpr int kMostRows = 1 << 16;
constexpr int kMostTokens = 1 << 24;
constexpr int kMostPasses = 10000;

// The GPU that CUDA calls device 0.
GpuMonitor monitor_gpu() {
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  const std::string visible = variable ? variable : "0";
  return GpuMonitor(visible.substr(0, visible.find(',')));
}

void print_json(const Json& json, int indent) {
  fmt::print("{}\n", json.dump(indent, ' ', false, Json::error_handler_t::replace));
  std::fflush(stdout);
}

// Reads "34816x5120" or "17-32".
std::vector<int> parse_numbers(const std::string& text, char separator) {
  std::vector<int> numbers;
  for (const std::string& part : CLI::detail::split(CLI::detail::to_lower(text), separator)) {
    const auto [end, error] = std::from_chars(part.data(), part.data() + part.size(), numbers.emplace_back());
    if (error != std::errc() || end != part.data() + part.size()) {
      throw InvalidInput("{:?} is not whole numbers joined by {:?}", text, separator);
    }
  }
  return numbers;
}

struct OpsFlags {
  OpSweep sweep;
  std::vector<std::string> shapes;
  std::vector<std::string> formats = {"gqh4"};
  std::vector<std::string> widths;
  std::vector<int> depths = {4096};
  std::string kind = "decode";
  SessionOptions session;
  std::string svg;
  bool json = false;
  bool shared_gpu = false;
};

std::vector<int> parse_widths(const OpsFlags& flags) {
  if (flags.widths.empty()) {
    return flags.kind == "decode" ? std::vector{1, 2, 4, 8, 9, 16, 17, 32, 33, 64}
                                  : std::vector{16, 64, 65, 128, 129, 256, 257, 512, 1024};
  }
  std::set<int> widths;
  for (const std::string& text : flags.widths) {
    const std::vector<int> ends = parse_numbers(text, '-');
    if (ends.size() > 2 || ends.front() < 1 || ends.front() > ends.back() || ends.back() > kMostRows) {
      throw InvalidInput("{:?} is not a width or a range such as 17-32, from 1 to {}", text, kMostRows);
    }
    for (int rows = ends.front(); rows <= ends.back(); ++rows) widths.insert(rows);
  }
  return {widths.begin(), widths.end()};
}

// One for each shape, and each format or depth. The default shapes are those of Qwen3.8-27B.
std::vector<OpSweep> expand(const OpsFlags& flags) {
  static const std::map<std::string, std::string> kShapes = {
      {"linear", "5120x17408"}, {"swiglu", "34816x5120"}, {"attention", "24x4x256"}, {"deltanet", "48x16x128"}};
  OpSweep sweep = flags.sweep;
  sweep.kind = flags.kind == "decode" ? RowKind::kDecode : RowKind::kPrompt;
  sweep.widths = parse_widths(flags);
  const bool matrix = sweep.op == "linear" || sweep.op == "swiglu";
  std::vector<OpSweep> sweeps;
  for (const std::string& shape : flags.shapes.empty() ? std::vector{kShapes.at(sweep.op)} : flags.shapes) {
    sweep.shape = parse_numbers(shape, 'x');
    for (size_t i = 0; i < (matrix ? flags.formats.size() : flags.depths.size()); ++i) {
      if (matrix) sweep.format = std::ranges::find(all_formats(), flags.formats[i], &FormatInfo::name)->format;
      if (!matrix) sweep.depth = flags.depths[i];
      check_sweep(sweeps.emplace_back(sweep));
    }
  }
  return sweeps;
}

Json to_json(const OpSeries& series) {
  const auto timing = [](const OpTiming& each) {
    return Json{
        {"rows", each.rows}, {"route", each.route}, {"ms", each.ms}, {"quartiles_ms", {each.low_ms, each.high_ms}}};
  };
  Json points = Json::array();
  for (const OpPoint& point : series.points) {
    Json others = Json::array();
    std::ranges::transform(point.others, std::back_inserter(others), timing);
    points.emplace_back(timing(point))
        .update({{"bytes_per_second", point.bytes_per_second},
                 {"flops_per_second", point.flops_per_second},
                 {"ceiling_share", point.ceiling_share},
                 {"other_routes", others},
                 {"flags", point.flags}});
  }
  return {{"name", series.name}, {"cold", series.cold}, {"points", points}};
}

void bench_ops(OpsFlags& flags, const std::string& options) {
  const EngineOptions engine = engine_options(flags.session, {});
  flags.sweep.options = engine.backend;
  const std::vector<OpSweep> sweeps = expand(flags);
  std::optional<OutputFile> plot;
  if (!flags.svg.empty()) plot.emplace(flags.svg);
  const auto make = [&](const BackendOptions& backend) { return make_backend(engine.device, backend); };
  const std::unique_ptr<Backend> backend = make(flags.sweep.options);
  const DeviceInfo device = backend->device();
  const GpuMonitor monitor = monitor_gpu();
  const auto refuse_if_shared = [&] {
    if (device.backend == "cuda" && !flags.shared_gpu) monitor.refuse_if_shared(1);
  };

  const Ceilings ceilings = backend->measure_ceilings();
  refuse_if_shared();
  std::FILE* table = flags.json ? stderr : stdout;
  fmt::print(table, "{}: ceilings of {:.1f} GB/s and {:.3f} TFLOP/s\n", device.description,
             ceilings.bytes_per_second / 1e9, ceilings.flops_per_second / 1e12);
  std::vector<OpSeries> results;
  Json series = Json::array();
  for (const OpSweep& sweep : sweeps) {
    results.push_back(sweep_op(sweep, make, ceilings, progress_bar()));
    refuse_if_shared();
    series.emplace_back(to_json(results.back()))["gpu"] = monitor.state();
    fmt::print(table, "\n{}", ops_table(results.back()));
    std::fflush(table);
  }
  if (flags.json) {
    print_json({{"build", describe_build()},
                {"device", device.description},
                {"options", options},
                {"ceilings",
                 {{"bytes_per_second", ceilings.bytes_per_second}, {"flops_per_second", ceilings.flops_per_second}}},
                {"series", series}},
               1);
  }
  if (plot) {
    plot->write(0, ops_plot(results, device.description));
    plot->publish();
  }
}

// The options that were given, as they could be typed again.
std::string given_options(const CLI::App& command) {
  std::string text;
  for (const CLI::Option* option : command.get_options([](const CLI::Option* each) { return each->count() > 0; })) {
    if (option->nonpositional()) text += " " + option->get_name();
    if (option->get_expected_max() > 0) text += " " + CLI::detail::join(option->results());
  }
  return text.substr(1);
}

void add_ops(CLI::App& bench) {
  const auto flags = std::make_shared<OpsFlags>();
  CLI::App& command = *bench.add_subcommand("ops", "Time one operator over widths, with a cold cache");
  const auto add_list = [&](const char* name, auto& values, const char* description) {
    return command.add_option(name, values, description)->delimiter(',')->allow_extra_args(false);
  };
  std::vector<std::string> formats;
  for (const FormatInfo& format : all_formats()) formats.emplace_back(format.name);
  command.add_option("OPERATOR", flags->sweep.op)
      ->required()
      ->transform(CLI::IsMember({"linear", "swiglu", "attention", "deltanet"}, CLI::ignore_case));
  add_list("--shape", flags->shapes,
           "ROWSxCOLUMNS, HEADSxKV_HEADSxSIZE or VALUE_HEADSxKEY_HEADSxSIZE; by default the 27B's");
  add_list("--format", flags->formats, "Of the weights")
      ->transform(CLI::IsMember(formats, CLI::ignore_case))
      ->capture_default_str();
  add_list("--widths", flags->widths, "Rows of a batch, as in 1,8,17-32");
  add_list("--depth", flags->depths, "Positions before a mixer's rows")
      ->check(CLI::Range(0, kMostTokens))
      ->capture_default_str();
  command.add_option("--kind", flags->kind, "Of the rows")
      ->transform(CLI::IsMember({"decode", "prompt"}, CLI::ignore_case))
      ->capture_default_str();
  command.add_option("--rounds", flags->sweep.rounds, "Timings of each width")
      ->check(CLI::Range(1, kMostPasses))
      ->capture_default_str();
  command.add_flag("--all-routes", flags->sweep.all_routes, "Time every route at every width that it can serve");
  command.add_flag("--null-arm", flags->sweep.null_arm, "Time the chosen route twice, to show the noise");
  command.add_option("--svg", flags->svg, "Write a plot to this file");
  command.add_flag("--json", flags->json, "Print the results and their provenance as JSON");
  command.add_flag("--shared-gpu", flags->shared_gpu, "Measure although another process holds the GPU");
  add_backend_flags(command, flags->session);
  command.callback([flags, &command] { bench_ops(*flags, given_options(command)); });
}

void add_workload_flags(CLI::App& command, Workload& workload) {
  CLI::Option_group& tests = *command.add_option_group("Test", "By default --decode 32");
  const auto add = [&](const std::string& test, int most, const char* description) {
    const auto choose = [&workload, test](int tokens) {
      workload.test = test;
      workload.tokens = tokens;
    };
    tests.add_option_function<int>("--" + test, choose, description)->check(CLI::Range(1, most));
  };
  add("prompt", kMostTokens, "A reading is a prompt of this length");
  add("decode", kMostTokens, "A reading is the time of a token, over so many");
  add("verify", kMaxDecodeRows, "A reading is a verification of so many tokens");
  tests.require_option(0, 1);
  command.add_option("--depth", workload.depth, "Tokens of context before the test")->check(CLI::Range(0, kMostTokens));
}

struct CompareFlags {
  std::vector<std::string> arms;
  CompareOptions options;
  double resolution_percent = 100 * options.resolution;
  int timeout_seconds = 600;
  bool json = false;
};

// "URL [MODEL]", "PROGRAM bench MODEL [FLAGS]" or "MODEL [FLAGS]".
Contender parse_arm(const std::string& text, const CompareFlags& flags) {
  std::vector<std::string> words = is_file(text) || is_folder(text) ? std::vector{text} : CLI::detail::split_up(text);
  CLI::detail::remove_quotes(words);
  if (words.empty()) throw InvalidInput("an arm is empty");
  const Workload& workload = flags.options.workload;
  if (words[0].starts_with("http://") || words[0].starts_with("https://")) {
    if (words.size() > 2) throw InvalidInput("arm {:?}: only a model's name may follow a URL", text);
    words.resize(2);
    return {text, [words, &flags] {
              return make_endpoint_arm(words[0], words[1], flags.options.workload, flags.timeout_seconds);
            }};
  }
  if (words.size() < 2 || words[1] != "bench") words.insert(words.begin(), {"/proc/self/exe", "bench"});
  const int readings = 1 + balanced_passes(flags.options, static_cast<int>(flags.arms.size()));
  words.insert(words.begin() + 2, {"arm", "--" + workload.test, std::to_string(workload.tokens), "--depth",
                                   std::to_string(workload.depth), "--readings", std::to_string(readings)});
  return {text, [words, &flags] { return make_process_arm(words, flags.timeout_seconds); }};
}

void add_compare(CLI::App& bench) {
  const auto flags = std::make_shared<CompareFlags>();
  CompareOptions& options = flags->options;
  CLI::App& command = *bench.add_subcommand("compare", "Find out whether arms differ by more than the noise");
  command
      .add_option("ARM", flags->arms,
                  "'MODEL [FLAGS]', 'PROGRAM bench MODEL [FLAGS]' or 'URL [MODEL]'; the first is the baseline")
      ->required()
      ->expected(2, 32);
  add_workload_flags(command, options.workload);
  command.add_option("--passes", options.passes, "Readings of each arm")
      ->check(CLI::Range(kLeastPasses, kMostPasses))
      ->capture_default_str();
  command.add_option("--resolution", flags->resolution_percent, "The least change to claim, in percent")
      ->check(CLI::Range(0.0, 100.0))
      ->capture_default_str();
  command.add_flag("--reload", options.reload, "Load an arm for each reading, if they do not fit in memory together");
  command.add_flag("--shared-gpu", options.shared_gpu, "Measure although another process holds the GPU");
  command.add_option("--timeout", flags->timeout_seconds, "Seconds that an arm may stay silent")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  command.add_flag("--json", flags->json, "Print the summary, every reading and the provenance as JSON");
  command.callback([flags] {
    flags->options.resolution = flags->resolution_percent / 100;
    std::vector<Contender> contenders;
    for (const std::string& arm : flags->arms) contenders.push_back(parse_arm(arm, *flags));
    const Json comparison = compare(contenders, flags->options, monitor_gpu(), progress_bar());
    fmt::print(flags->json ? stderr : stdout, "{}", comparison_table(comparison));
    if (flags->json) print_json(comparison, 1);
  });
}

struct ArmFlags {
  std::string model;
  Workload workload;
  int readings = 1;
  SamplingOptions sampling{.seed = 0};
  SessionOptions session;
};

void serve_arm(ArmFlags& flags) {
  constexpr int kVerifications = 15;
  const Workload& workload = flags.workload;
  // With the same depth for every reading, the context is computed once.
  StepTests tests{.depths = std::vector(flags.readings, workload.depth),
                  .repetitions = workload.test == "verify" ? kVerifications : 1};
  if (workload.test == "prompt") tests.prompts = {workload.tokens};
  if (workload.test == "decode") tests.decode = workload.tokens;
  if (workload.test == "verify") tests.verifies = {workload.tokens};
  EngineOptions options = engine_options(flags.session, progress_bar());
  options.capacity = tests.capacity(options.capacity);
  const auto model = open_model(flags.model, progress_bar());
  tests.sampling = resolve_sampling(flags.sampling, model->default_sampling());
  Engine engine(*model, options);

  const Json description = {{"build", describe_build()},
                            {"device", engine.device().description},
                            {"gpu", engine.device().backend == "cuda"},
                            {"model", flags.model},
                            {"weights_sha256", weights_digest(model->checkpoint())}};
  const auto wait_for_read = [&] {
    for (std::string request; std::getline(std::cin, request);) {
      if (request == "read") return;
      print_json(description, -1);
    }
    throw Error("the comparison has ended");
  };
  wait_for_read();
  measure_steps(engine, tests, [&](const StepResult& result) {
    print_json({{"ms", result.ms}}, -1);
    wait_for_read();
  });
}

void add_arm(CLI::App& bench) {
  const auto flags = std::make_shared<ArmFlags>();
  CLI::App& command = *bench.add_subcommand("arm", "Take readings when `bench compare` asks")->group("");
  add_model_argument(command, flags->model)->required();
  add_workload_flags(command, flags->workload);
  command.add_option("--readings", flags->readings)->check(CLI::Range(1, 2 * kMostPasses));
  add_session_flags(command, flags->session);
  flags->session.draft = "none";
  add_sampling_flags(command, flags->sampling);
  command.callback([flags] { serve_arm(*flags); });
}

}  // namespace

void add_bench_instruments(CLI::App& bench) {
  add_ops(bench);
  add_compare(bench);
  add_arm(bench);
}

}  // namespace nibble
