#include <fmt/format.h>
#include <fmt/ranges.h>

#include <charconv>
#include <filesystem>
#include <limits>

#include "api/options.h"
#include "api/start_engine.h"
#include "commands.h"
#include "core/error.h"
#include "engine/evaluate.h"
#include "engine/evaluate_ratio.h"
#include "engine/evaluate_store.h"
#include "flags.h"
#include "io/file.h"
#include "io/json.h"
#include "progress_bar.h"

namespace nibble {
namespace {

struct EvalFlags {
  std::string model;
  std::optional<std::string> text;
  std::optional<std::string> ids;
  std::optional<std::string> reference;
  std::string reference_device = "auto";
  std::optional<std::string> saved_reference;
  std::optional<std::string> logits;
  bool decode = false;
  bool json = false;
  bool cuts_windows = false;  // Whether --window or --score-from was given.
  WindowOptions windows;
  SessionOptions session;
};

// Numbers between spaces or commas; a JSON array will do.
std::vector<int32_t> read_ids(const std::string& path) {
  constexpr std::string_view kSeparators = " \t\r\n,[]";
  const std::string text = read_text(path);
  std::vector<int32_t> ids;
  for (size_t at = 0; (at = text.find_first_not_of(kSeparators, at)) != std::string::npos;) {
    const std::string_view word = std::string_view(text).substr(at, text.find_first_of(kSeparators, at) - at);
    const auto [end, error] = std::from_chars(word.begin(), word.end(), ids.emplace_back());
    if (error != std::errc() || end != word.end())
      throw InvalidInput("{}: {:?} is no token id", path, word.substr(0, 32));
    at += word.size();
  }
  return ids;
}

ScoredText read_windows(const Model& model, const EvalFlags& flags) {
  if (flags.ids) return cut_for_scoring(read_ids(*flags.ids), flags.windows);
  const std::string text = read_text(flags.text.value());
  WindowOptions options = flags.windows;
  if (const auto start = tokenize(model, ""); !start.empty()) options.bos = start.front();
  return cut_for_scoring(naming(*flags.text, [&] { return tokenize(model, text); }), options);
}

// The yardstick takes none of the options that trade accuracy for speed.
SessionOptions reference_options(const EvalFlags& flags) {
  const SessionOptions& given = flags.session;
  return {.device = flags.reference_device == "auto" ? given.device : flags.reference_device,
          .threads = given.threads,
          .context = given.context,
          .chunk_size = given.chunk_size,
          .activation_bits = 16,
          .draft = "none",
          .all_logits = true,
          .log = given.log};
}

Engine start(const Model& model, const SessionOptions& options) {
  return start_engine(model, engine_options(options, progress_bar()), options.log, progress_bar());
}

using Figures = std::vector<std::pair<std::string_view, Estimate>>;

void print_table(const Figures& figures) {
  for (const auto& [name, figure] : figures) {
    const std::string value = fmt::format("{:<22}{:.6g}", name, figure.value);
    if (figure.interval) {
      fmt::print("{:<36}95%: {:.6g}\n", value, fmt::join(*figure.interval, " to "));
    } else {
      fmt::print("{}\n", value);
    }
  }
}

void print_json(const Figures& figures, nlohmann::json object = {}) {
  for (const auto& [name, figure] : figures) {
    object[name] = figure.value;
    if (figure.interval) object[fmt::format("{}_interval", name)] = *figure.interval;
  }
  fmt::print("{}\n", object.dump());
}

void print_scores(const Scores& scores, const EvalFlags& flags) {
  Figures figures = {{"perplexity", scores.perplexity}};
  nlohmann::json details = {{"tokens", scores.tokens}};
  if (flags.reference) {
    figures.insert(figures.end(), {{"reference_perplexity", scores.reference_perplexity},
                                   {"perplexity_ratio", scores.perplexity_ratio},
                                   {"mean_kl", scores.mean_divergence},
                                   {"p99_kl", {scores.divergence_99}},
                                   {"max_kl", {scores.max_divergence}},
                                   {"top1_agreement", scores.top1_agreement}});
    details["window_kl"] = scores.window_divergences;
  }
  if (flags.json) return print_json(figures, details);
  fmt::print("{:<22}{}\n", "tokens", scores.tokens);
  print_table(figures);
}

std::unique_ptr<StoredReference> open_stored_reference(const EvalFlags& flags) {
  if (!flags.reference || !StoredReference::is_one(*flags.reference)) {
    if (!flags.text && !flags.ids) throw InvalidInput("there is nothing to score; give --text or --ids");
    return nullptr;
  }
  if (flags.text || flags.ids || flags.cuts_windows) {
    throw InvalidInput("{} holds its own text; leave out --text, --ids, --window and --score-from", *flags.reference);
  }
  return std::make_unique<StoredReference>(*flags.reference, flags.windows.most);
}

// An output may not replace another file of the command, nor one in a model's folder.
void check_outputs(const EvalFlags& flags) {
  namespace fs = std::filesystem;
  const std::array<std::optional<std::string>, 6> paths = {flags.saved_reference, flags.logits, flags.model,
                                                           flags.reference,       flags.text,   flags.ids};
  for (size_t index = 0; index < 2; ++index) {
    const std::optional<std::string>& output = paths[index];
    for (const std::optional<std::string>& other : std::span(paths).subspan(index + 1)) {
      if (!output || !other || output->empty()) continue;
      std::error_code absent;
      const fs::path whole = fs::absolute(*output).lexically_normal();
      if (whole == fs::absolute(*other, absent).lexically_normal() || fs::equivalent(whole, *other, absent) ||
          (is_file(whole) && fs::equivalent(whole.parent_path(), *other, absent))) {
        throw InvalidInput("writing {} would destroy {}; choose another name", *output, *other);
      }
    }
  }
}

void eval(EvalFlags& flags) {
  check_outputs(flags);
  std::unique_ptr<StoredReference> stored = open_stored_reference(flags);
  const auto model = open_model(flags.model, progress_bar());
  const auto original = flags.reference && !stored ? open_model(*flags.reference, progress_bar()) : nullptr;
  const ScoredText windows = stored ? stored->windows() : read_windows(*model, flags);
  const int vocabulary = vocabulary_size(*model);

  std::optional<ReferenceWriter> saved;
  if (flags.saved_reference) saved.emplace(*flags.saved_reference, windows, vocabulary);
  std::optional<OutputFile> logits;
  if (flags.logits) {
    require_space(logits.emplace(*flags.logits), *flags.logits, windows.rows() * vocabulary * int64_t{sizeof(float)});
  }
  int64_t written = 0;
  const auto write = [&](std::span<const float> rows) {
    if (saved) saved->append(rows);
    if (logits) logits->write(written, {reinterpret_cast<const char*>(rows.data()), rows.size_bytes()});
    written += static_cast<int64_t>(rows.size_bytes());
  };

  flags.session.context = std::max(flags.session.context, windows.size);
  flags.session.all_logits = true;
  if (saved && flags.session.activation_bits == 0) flags.session.activation_bits = 16;
  Engine engine = start(*model, flags.session);
  std::optional<Engine> yardstick;
  std::unique_ptr<Predictions> reference = std::move(stored);
  if (original) reference = predict(yardstick.emplace(start(*original, reference_options(flags))), windows);

  const auto predictions = predict(engine, windows, flags.decode ? RowKind::kDecode : RowKind::kPrompt);
  const Scores scores = evaluate(windows, *predictions, reference.get(), write, progress_bar());
  if (saved) saved->publish();
  if (logits) logits->publish();
  print_scores(scores, flags);
}

Scoring read_scoring(const std::string& path) {
  const nlohmann::json scores = read_json_object(path);
  try {
    return {path, scores.at("window_kl"), scores.at("reference_perplexity")};
  } catch (const nlohmann::json::exception&) {
    throw InvalidInput("{} is not the output of `nibble eval --reference ... --json`", path);
  }
}

void print_ratio(const std::vector<std::string>& paths, bool json) {
  const Scoring first = read_scoring(paths[0]);
  const Estimate ratio = divergence_ratio(first, read_scoring(paths[1]));
  if (json) return print_json({{"kl_ratio", ratio}});
  print_table({{"kl_ratio", ratio}});
  if (!shows_difference(ratio)) fmt::print("No result: this much text cannot tell the two apart.\n");
}

void add_ratio_command(CLI::App& eval) {
  CLI::App& command = *eval.add_subcommand("ratio", "Divide one file's KL divergence by another's, with an interval");
  const CLI::Option* paths = command.add_option("SCORES", "Two outputs of --json")->expected(2)->required();
  const CLI::Option* json = command.add_flag("--json", "Print a JSON object");
  command.callback([paths, json] { print_ratio(paths->results(), json->as<bool>()); });
}

}  // namespace

CLI::App& add_eval_command(CLI::App& app) {
  const auto flags = std::make_shared<EvalFlags>();
  WindowOptions& windows = flags->windows;
  CLI::App& command =
      *app.add_subcommand("eval", "Measure perplexity, KL divergence from another model, or HumanEval+");
  add_model_argument(command, flags->model);
  CLI::Option* text = add_text_flag(command, "--text", flags->text, "The text file to score");
  add_text_flag(command, "--ids", flags->ids, "Or a file of token ids, between spaces or commas")->excludes(text);
  command.add_option("--window", windows.size, "Tokens that are scored from one empty context")
      ->check(CLI::Range(2, 1 << 24))
      ->capture_default_str();
  command.add_option("--windows", windows.most, "Stop after so many")
      ->check(CLI::Range(0, std::numeric_limits<int>::max()));
  command.add_option("--score-from", windows.score_from, "A window's first position to count; by default its middle");
  CLI::Option* reference = add_text_flag(command, "--reference", flags->reference,
                                         "A model to compare with, or a file from --save-reference");
  add_device_flag(command, "--reference-device", flags->reference_device, "Its back end; by default the model's")
      ->needs(reference);
  add_text_flag(command, "--save-reference", flags->saved_reference, "Store the text and this model's predictions here")
      ->excludes(reference);
  command.add_flag("--decode", flags->decode, "Score token by token, with the arithmetic of generation");
  add_text_flag(command, "--logits", flags->logits, "Write the scored rows' logits here, as little-endian float32");
  command.add_flag("--json", flags->json, "Print the scores as a JSON object");
  add_session_flags(command, flags->session);
  flags->session.draft = "none";
  add_ratio_command(command);
  command.callback([flags, &command] {
    if (!command.get_subcommands().empty()) return;
    if (flags->model.empty()) throw CLI::RequiredError("MODEL");
    flags->cuts_windows = command.count("--window") + command.count("--score-from") > 0;
    eval(*flags);
  });
  return command;
}

}  // namespace nibble
