#pragma once

#include <span>
#include <vector>

#include "quantize/calibration.h"

namespace nibble {

// `streams` holds versions of the same `rows` of the residual stream after the last layer. Returns, for each, the mean
// KL divergence of its predictions from the first one's. Only each row's 64 likeliest tokens count, so that hundreds of
// versions cost little more than one pass through the head.
std::vector<double> stream_divergences(const Calibration& calibration, std::span<const float> streams, int rows);

}  // namespace nibble
