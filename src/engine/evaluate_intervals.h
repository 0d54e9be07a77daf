// Confidence intervals for means over a text. The tokens of a window are not independent, nor are neighbouring windows
// of one document, so the unit is a batch of consecutive windows (the method of batch means). Each function takes the
// means of equally long windows, in order.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

namespace nibble {

struct Estimate {
  double value = 0;
  std::optional<std::array<double, 2>> interval;  // 95%. One window gives none.
};

// Of e to the power of the mean.
Estimate estimate_exponential(std::span<const double> windows);
// Of a mean that cannot be negative and has a long upper tail: the interval is symmetric in its logarithm.
Estimate estimate_positive(std::span<const double> windows);
// Of the ratio of two positive means over the same windows. Pairing cancels the differences between the windows.
Estimate estimate_ratio(std::span<const double> numerators, std::span<const double> denominators);
// Of the share of successes among `trials` in all. The interval has a width even if every trial succeeded.
Estimate estimate_share(std::span<const double> windows, int64_t trials);

}  // namespace nibble
