// Multiplying a column of weights by s and dividing its input by s changes no output, but spends more of each group's
// levels on that column. The division is folded into the tensor that makes the input, so the file stays an ordinary
// one.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "models/config.h"

namespace nibble {

struct Fold {
  std::vector<std::string> matrices;
  std::vector<float> scales;  // For each of their columns.
  // Each is to have row i, or element i if it is a vector, divided by divisors[i].
  std::vector<std::string> tensors;
  std::vector<float> divisors;
};

// For matrices of one block that share an input, whose errors cost `importance` by column. If nothing can take the
// division, the fold is empty.
Fold choose_fold(const Checkpoint& source, const ModelConfig& config, std::span<const std::string> matrices,
                 std::span<const float> importance);

// Changes the tensors concerned, as they load.
void apply_fold(const Fold& fold, Checkpoint& weights);

std::vector<float> inverses(std::vector<float> values);
// In F32, with columns multiplied by `scales` and rows divided by `divisors`. Either may be empty.
Matrix rescaled(const Matrix& matrix, std::span<const float> scales, std::span<const float> divisors = {});

}  // namespace nibble
