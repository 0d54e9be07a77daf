// A matrix that writes the stream need not stay near its original: it can also make up for the errors of everything
// that was quantised before it, as far as its input predicts them.
#pragma once

#include <array>
#include <vector>

#include "quantize/output_metric.h"

namespace nibble {

// Each of `halves` is the sum of t xᵀ over one half of the text, where x is a matrix's input and t what its output
// lacks. Returns the shifts for the `encode` of rounding.h. They are those of the least-squares fit, cut back to the
// share on which the halves agree, since the rest would only suit this text.
std::vector<float> refit_shifts(const OutputMetric& metric, std::array<std::vector<float>, 2> halves);

}  // namespace nibble
