#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/gram.h"
#include "quantize/folding.h"
#include "quantize/output_metric.h"

namespace nibble {

// Encodes the matrices that share one input.
class SharedInput {
 public:
  explicit SharedInput(const Gram& gram);

  // Null if the rows are no multiple of kPanel. Such matrices are rounded plainly.
  const OutputMetric* metric() const { return metric_ ? &*metric_ : nullptr; }

  // Chooses a fold for these matrices. From then on `encode` is for matrices that have taken it.
  Fold fold(const Checkpoint& weights, const ModelConfig& config, std::span<const std::string> matrices);
  // `shifts` are as for the `encode` of rounding.h.
  Weight encode(const Weight& weight, Format format, std::span<const float> shifts = {}) const;

 private:
  std::optional<OutputMetric> metric_;
  std::vector<float> largest_;
};

}  // namespace nibble
