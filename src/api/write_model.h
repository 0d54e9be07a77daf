// What `quantize` and `synth` share.
#pragma once

#include <cstdint>
#include <string>

#include "core/progress.h"
#include "quantize/recipe.h"

namespace nibble {

// Throws InvalidInput if writing `output` would destroy `source`, a part of it, or a file that is no GGUF file.
void check_output(const std::string& output, const std::string& source);

// Checks each path and writes the model. Returns a table of what it holds, and which tensors have another format than
// the recipe's.
std::string write_model(const PlannedModel& model, const std::string& output, int64_t split_bytes,
                        const std::string& source, const Progress& progress);

}  // namespace nibble
