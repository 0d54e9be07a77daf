// What `quantize` and `synth` share.
#pragma once

#include <cstdint>
#include <string>

#include "commands.h"
#include "quantize/recipe.h"

namespace nibble {

struct OutputFlags {
  std::string path;
  int64_t split_bytes = 0;
};

// Adds OUT, so it must follow the command's other positional arguments.
void add_output_flags(CLI::App& command, OutputFlags& output);

// Throws InvalidInput if writing `output` would destroy `source`, a part of it, or a file that is no GGUF file.
void check_output(const std::string& output, const std::string& source);

// Checks each path and writes the model with a progress bar. Then prints what it holds, and which tensors have another
// format than the recipe's.
void write_model(const PlannedModel& model, const OutputFlags& output, const std::string& source);

}  // namespace nibble
