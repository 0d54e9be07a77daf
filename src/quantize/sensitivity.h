#pragma once

#include "quantize/allocation.h"
#include "quantize/calibration.h"

namespace nibble {

// Of each matrix that `is_allocated`, among those of `smallest_formats`. Does whatever part of the measurement the
// work folder lacks.
Sensitivities measure_sensitivities(const Calibration& calibration, const std::vector<Assignment>& assignments);

}  // namespace nibble
