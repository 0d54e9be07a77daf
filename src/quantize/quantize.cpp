#include "quantize/quantize.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "backends/host/memory.h"
#include "core/error.h"
#include "formats/encode.h"
#include "io/sha256.h"
#include "quantize/calibrated.h"
#include "quantize/calibration_text.h"
#include "quantize/sensitivity.h"
#include "quantize/super_weights.h"

namespace nibble {
namespace {

constexpr int kMostCalibrationTokens = 1 << 24;
// Change this with anything that changes what a piece of the work folder holds.
constexpr const char* kMethod = "method 2";

// Makes the pages of a mapped tensor leave the process's memory with its matrix.
void release_after_use(std::vector<Weight>& tensors) {
  for (Weight& tensor : tensors) {
    tensor.load = [load = std::move(tensor.load)] {
      Matrix matrix = load();
      matrix.data = {matrix.data.get(), [owner = matrix.data, bytes = matrix.bytes()](const uint8_t* start) {
                       host::release_file_pages(start, bytes);
                     }};
      return matrix;
    };
  }
}

// Each tensor comes from `finished`, or else is rounded plainly.
PlannedModel assemble(const Checkpoint& source, std::vector<Assignment> assignments, const Recipe& recipe,
                      const Checkpoint& finished = {}) {
  PlannedModel model{{source.metadata}, std::move(assignments)};
  for (const Assignment& assigned : model.assignments) {
    const Weight* ready = finished.find(assigned.tensor.name);
    model.checkpoint.tensors.push_back(
        encoded_on_load(*(ready ? ready : source.find(assigned.tensor.name)), assigned.format));
  }
  record_recipe(recipe, model.checkpoint.metadata);
  return model;
}

std::vector<Assignment> formats_by_recipe(const Checkpoint& source, const Recipe& recipe) {
  const ModelConfig config = read_config(source);
  std::vector<Assignment> assignments = assign_formats(config, recipe);
  protect_super_weights(source, config.layers, assignments);
  return assignments;
}

// Stands for all of the source, and for the method.
std::string fingerprint(const Checkpoint& source, const Progress& progress) {
  std::string parts = kMethod;
  for (const auto& [key, value] : source.metadata.entries()) {
    std::visit([&parts, &name = key](const auto& stored) { parts += fmt::format("\n{} {}", name, stored); }, value);
  }
  for (int64_t done = 0; const Weight& tensor : source.tensors) {
    const Matrix matrix = tensor.load();
    const Header& header = matrix.header;
    const std::string_view bytes(reinterpret_cast<const char*>(matrix.data.get()), matrix.bytes());
    parts += fmt::format("\n{} {} {} {} {} {} {}", tensor.name, info(matrix.format).name, header.scale, header.divides,
                         header.grid, matrix.row_scales, std::hash<std::string_view>()(bytes));
    progress("Reading the source", ++done, std::ssize(source.tensors));
  }
  return parts;
}

// The model writes in about 4.5 bits, so that it needs no more memory than the result will.
Windows own_text(const Checkpoint& source, const QuantizeOptions& options, const WorkFolder& all,
                 const Progress& progress) {
  constexpr const char* kText = "text";
  const WorkFolder work = all.with(std::to_string(options.calibration_tokens));
  Windows text;
  if (work.has(kText)) {
    const Metadata saved = work.read(kText).metadata;
    const auto tokens = saved.get<std::vector<int64_t>>("tokens");
    text = {static_cast<int>(saved.get<int64_t>("length")), {tokens.begin(), tokens.end()}};
  }
  if (std::ssize(text.tokens) >= options.calibration_tokens) return text;
  const Recipe& recipe = find_recipe("q4_k");
  const Model writer(assemble(source, formats_by_recipe(source, recipe), recipe).checkpoint);
  generate_windows(writer, options.device, options.calibration_tokens, progress, text, [&] {
    Checkpoint piece;
    piece.metadata.set("length", text.length);
    piece.metadata.set("tokens", text.tokens);
    work.write(kText, piece);
  });
  return text;
}

void check_stream_fits(int64_t tokens, const ModelConfig& config) {
  const int64_t bytes = 2 * tokens * config.hidden * int64_t{sizeof(float)};
  if (const int64_t free = host::free_memory_bytes(); bytes > free) {
    throw OutOfMemory("calibrating on {} tokens needs over {} bytes of memory, but {} are available; use fewer", tokens,
                      bytes, free);
  }
}

PlannedModel calibrate(const Model& model, const QuantizeOptions& options, const Progress& progress) {
  // What can be refused comes before the first long step.
  const Checkpoint& source = model.checkpoint();
  const std::string label = fmt::format("{:g} bits", options.bits.value_or(0));
  const Recipe recipe = options.type ? find_recipe(*options.type) : Recipe{label};
  const auto backend = make_backend(options.device, {});
  const auto exact_backend = make_backend(options.device, {.activations = Activations::k16});
  model.tokenizer();  // Throws if there is none.
  std::optional<Windows> given;
  if (options.calibration_text) given = cut_windows(model, *options.calibration_text, options.calibration_tokens);
  check_stream_fits(given ? std::ssize(given->tokens) : options.calibration_tokens, model.config());
  std::vector<Assignment> assignments =
      options.bits ? smallest_formats(model.config(), *options.bits) : formats_by_recipe(source, recipe);

  const WorkFolder work = WorkFolder(options.work_folder).with(fingerprint(source, progress));
  const Windows text = given ? *given : own_text(source, options, work, progress);
  const std::string text_digest = sha256(text.tokens.data(), std::span(text.tokens).size_bytes());
  const Calibration calibration{source, model.config(),         *backend, *exact_backend,
                                text,   work.with(text_digest), progress};
  if (options.bits) allocate_bits(measure_sensitivities(calibration, assignments), *options.bits, assignments);
  Checkpoint finished{.tensors = encode_blocks(calibration, assignments)};
  release_after_use(finished.tensors);

  PlannedModel result = assemble(source, std::move(assignments), recipe, finished);
  result.calibration = {given ? "given" : "generated", std::ssize(text.tokens), text_digest};
  record_calibration(*result.calibration, result.checkpoint.metadata);
  result.clear_work = [work] { work.clear(); };
  return result;
}

}  // namespace

void check_options(const QuantizeOptions& options) {
  if (options.type.has_value() == options.bits.has_value()) throw InvalidInput("give either --type or --bits");
  if (options.type) check_can_encode(find_recipe(*options.type).layers);
  if (options.calibration_tokens < 1 || options.calibration_tokens > kMostCalibrationTokens) {
    throw InvalidInput("cannot calibrate on {} tokens; the range is 1 to {}", options.calibration_tokens,
                       kMostCalibrationTokens);
  }
}

PlannedModel quantize(Checkpoint source, const QuantizeOptions& options, const Progress& progress) {
  check_options(options);
  release_after_use(source.tensors);
  if (options.calibrates()) {
    return calibrate(Model(std::move(source)), options, progress ? progress : Progress([](auto...) {}));
  }
  const Recipe& recipe = find_recipe(*options.type);
  return assemble(source, formats_by_recipe(source, recipe), recipe);
}

}  // namespace nibble
