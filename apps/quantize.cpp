#include "quantize/quantize.h"

#include <fmt/base.h>

#include <memory>

#include "api/hub_options.h"
#include "commands.h"
#include "engine_flags.h"
#include "io/file.h"
#include "models/open.h"
#include "progress_bar.h"
#include "write_model.h"

namespace nibble {
namespace {

struct QuantizeFlags {
  std::string source;
  OutputFlags output;
  QuantizeOptions options;
  std::optional<std::string> calibration;
  std::optional<std::string> work_folder;
};

void quantize_command(QuantizeFlags& flags) {
  // All of this comes before any download.
  QuantizeOptions& options = flags.options;
  check_options(options);
  check_output(flags.output.path, flags.source);
  if (flags.calibration) options.calibration_text = read_text(*flags.calibration);
  options.work_folder = flags.work_folder.value_or(flags.output.path + ".work");
  if (options.calibrates()) OutputFile{flags.output.path};  // Throws now what writing would throw much later.

  Checkpoint source = open_checkpoint(flags.source, hub_options_from_environment(), progress_bar());
  const PlannedModel model = quantize(std::move(source), options, progress_bar());
  write_model(model, flags.output, flags.source);
  if (!model.calibration) return;
  if (!flags.work_folder) model.clear_work();
  fmt::print("calibrated on {} tokens of {} text{}\n", model.calibration->tokens, model.calibration->origin,
             model.calibration->tokens < options.calibration_tokens ? "; a longer one would do better" : "");
}

}  // namespace

void add_quantize_command(CLI::App& app) {
  const auto flags = std::make_shared<QuantizeFlags>();
  QuantizeOptions& options = flags->options;
  CLI::App& command = *app.add_subcommand("quantize", "Write a model as a GGUF file in other weight formats");
  command.add_option("SOURCE", flags->source, "A GGUF file, a Hugging Face folder or a hub name")->required();
  add_output_flags(command, flags->output);
  command.add_option("--bits", options.bits, "Calibrate, and choose the formats that do best in so many bits a weight");
  add_text_flag(command, "--type", options.type, "Or one of " + recipe_names());
  add_text_flag(command, "--calibration", flags->calibration, "Calibrate on this text file");
  command.add_flag("--calibrate", options.calibrate, "Calibrate a --type on text that the model writes itself");
  command.add_option("--calibration-tokens", options.calibration_tokens, "How much of the text to use")
      ->capture_default_str();
  add_text_flag(command, "--work-dir", flags->work_folder,
                "Keep the measurements in this folder, so that other sizes can reuse them");
  add_device_flag(command, "--device", options.device, "The back end that calibration runs the model on");
  command.callback([flags] { quantize_command(*flags); });
}

}  // namespace nibble
