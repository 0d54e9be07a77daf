#pragma once

#include "formats/matrix.h"

namespace nibble {

struct ErrorMetric;

// As `encode`, but with the scales, codes and grid that cost least under `metric`. A row must be a multiple of kPanel.
Matrix encode(const Matrix& source, Format format, const ErrorMetric& metric);

}  // namespace nibble
