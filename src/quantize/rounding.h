#pragma once

#include <span>

#include "formats/matrix.h"

namespace nibble {

struct ErrorMetric;

// As `encode`, but with the scales, codes and grid that cost least under `metric`. A row must be a multiple of kPanel.
// `shifts` is empty, or has for each weight a further term of its bracket in the metric; that moves the aim away from
// `source`.
Matrix encode(const Matrix& source, Format format, const ErrorMetric& metric, std::span<const float> shifts = {});

}  // namespace nibble
