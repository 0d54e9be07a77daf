#include "quantize/quantize.h"

#include <memory>

#include "api/hub_options.h"
#include "commands.h"
#include "models/open.h"
#include "progress_bar.h"
#include "write_model.h"

namespace nibble {

void add_quantize_command(CLI::App& app) {
  struct Options {
    std::string source;
    OutputFlags output;
  };
  const auto options = std::make_shared<Options>();
  CLI::App* command = app.add_subcommand("quantize", "Write a model as a GGUF file in another weight format");
  command->add_option("SOURCE", options->source, "A GGUF file, a Hugging Face folder or a hub name")->required();
  add_output_flags(*command, options->output);
  command->callback([options] {
    const Recipe& recipe = find_recipe(options->output.type);
    check_output(options->output.path, options->source);  // Before any download.
    Checkpoint source = open_checkpoint(options->source, hub_options_from_environment(), progress_bar());
    write_model(quantize(std::move(source), recipe), options->output, options->source);
  });
}

}  // namespace nibble
