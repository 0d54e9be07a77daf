// The commands that write a model: `quantize` and `synth`.
#include "quantize/quantize.h"

#include <fmt/base.h>

#include <memory>

#include "api/write_model.h"
#include "commands.h"
#include "flags.h"
#include "quantize/synth.h"

namespace nibble {
namespace {

// Adds OUT, so it must follow the command's other positional arguments.
void add_output_flags(CLI::App& command, std::string& path, int64_t& split_bytes) {
  command.add_option("OUT", path, "The GGUF file to write")->required();
  command.add_option("--split-size", split_bytes, "Write parts of about this size at most, such as 500MB or 4GiB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description("SIZE"))
      ->check(CLI::PositiveNumber.description(""));
}

}  // namespace

void add_quantize_command(CLI::App& app) {
  struct Flags {
    QuantizeJob job;
    std::optional<std::string> calibration;
  };
  const auto flags = std::make_shared<Flags>();
  QuantizeJob& job = flags->job;
  CLI::App& command = *app.add_subcommand("quantize", "Write a model as a GGUF file in other weight formats");
  command.add_option("SOURCE", job.source, "A GGUF file, a Hugging Face folder or a hub name")->required();
  add_output_flags(command, job.output, job.split_bytes);
  command.add_option("--bits", job.bits, "Calibrate, and choose the formats that do best in so many bits a weight");
  add_text_flag(command, "--type", job.type, "Or one of " + recipe_names());
  add_text_flag(command, "--calibration", flags->calibration, "Calibrate on this text file");
  command.add_flag("--calibrate", job.calibrate, "Calibrate a --type on text that the model writes itself");
  command.add_option("--calibration-tokens", job.calibration_tokens, "How much of the text to use")
      ->default_str(std::to_string(QuantizeOptions().calibration_tokens));
  add_text_flag(command, "--work-dir", job.work_folder,
                "Keep the measurements in this folder, so that other sizes can reuse them");
  command.add_option("--device", job.device, "Where calibration runs the model: auto, cuda, cpu or reference");
  command.callback([flags] {
    if (flags->calibration) flags->job.calibration_text = read_text(*flags->calibration);
    fmt::print("{}", quantize(flags->job, progress_bar()));
  });
}

void add_synth_command(CLI::App& app) {
  struct Flags {
    std::string config;
    std::string output;
    int64_t split_bytes = 0;
    std::string type;
    uint64_t seed = 0;
  };
  const auto flags = std::make_shared<Flags>();
  CLI::App& command = *app.add_subcommand("synth", "Write a model of a given shape with random weights");
  command.add_option("CONFIG", flags->config, "A Hugging Face config.json")->required();
  add_output_flags(command, flags->output, flags->split_bytes);
  command.add_option("--type", flags->type, "One of " + recipe_names())->required();
  command.add_option("--seed", flags->seed, "The same seed gives the same file")->capture_default_str();
  command.callback([flags] {
    const PlannedModel model = synthesize(flags->config, find_recipe(flags->type), flags->seed);
    fmt::print("{}", write_model(model, flags->output, flags->split_bytes, flags->config, progress_bar()));
  });
}

}  // namespace nibble
