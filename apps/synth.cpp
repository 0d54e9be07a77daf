#include "quantize/synth.h"

#include <memory>

#include "commands.h"
#include "write_model.h"

namespace nibble {

void add_synth_command(CLI::App& app) {
  struct Options {
    std::string config;
    OutputFlags output;
    std::string type;
    uint64_t seed = 0;
  };
  const auto options = std::make_shared<Options>();
  CLI::App* command = app.add_subcommand("synth", "Write a model of a given shape with random weights");
  command->add_option("CONFIG", options->config, "A Hugging Face config.json")->required();
  add_output_flags(*command, options->output);
  command->add_option("--type", options->type, "One of " + recipe_names())->required();
  command->add_option("--seed", options->seed, "The same seed gives the same file")->capture_default_str();
  command->callback([options] {
    const Recipe& recipe = find_recipe(options->type);
    write_model(synthesize(options->config, recipe, options->seed), options->output, options->config);
  });
}

}  // namespace nibble
