#pragma once

#include <optional>

#include "quantize/folding.h"
#include "quantize/moments.h"
#include "quantize/output_metric.h"

namespace nibble {

// Encodes the matrices that share one input. Their columns take the scales of its fold.
class SharedInput {
 public:
  SharedInput(const Calibration& calibration, const Moments& moments);

  const Fold& fold() const { return fold_; }
  // With rows divided by `divisors`, for the fold of a later input.
  Matrix encode(const Weight& weight, Format format, std::span<const float> divisors = {}) const;

 private:
  std::optional<OutputMetric> metric_;  // Rows that are no multiple of kPanel are rounded plainly.
  Fold fold_;
  float largest_input_ = 0;
};

}  // namespace nibble
