#pragma once

#include <vector>

#include "quantize/calibration.h"
#include "quantize/recipe.h"

namespace nibble {

// Encodes the model in these formats, going on from what the work folder has. Returns the tensors that this
// replaces, which load from the folder. They include the norms that take a fold.
std::vector<Weight> encode_blocks(const Calibration& calibration, const std::vector<Assignment>& assignments);

}  // namespace nibble
