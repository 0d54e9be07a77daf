// Spending a size budget where it lowers the divergence most.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "quantize/recipe.h"

namespace nibble {

// By matrix: the KL divergence that it adds, over the Gaussian error of its format.
using Sensitivities = std::map<std::string, double>;

// The mean squared error that a format which a budget can choose leaves in weights of variance 1.
double gaussian_error(Format format);

// The formats from which a budget of `bits` a weight starts: the smallest for the layers' matrices, and the final ones
// for the rest. Throws InvalidInput if those already exceed it, or it is more than a file can use.
std::vector<Assignment> smallest_formats(const ModelConfig& config, double bits);
// Whether the budget decides this tensor's format.
bool is_allocated(const TensorSpec& tensor, const ModelConfig& config);

// Raises formats, the most rewarding for its bytes first, while the mean over all tensors stays within `bits`.
void allocate_bits(const Sensitivities& sensitivities, double bits, std::vector<Assignment>& assignments);

}  // namespace nibble
