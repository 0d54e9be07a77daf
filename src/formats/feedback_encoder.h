// Encoding under an ErrorMetric: each weight is rounded so as to make up for the errors of those before it, as in GPTQ,
// and each candidate scale is judged by the cost that it leaves after such rounding.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "formats/format.h"
#include "formats/scale_search.h"

namespace nibble {

// Whole blocks of sixteen rows, one row in each lane, in units of the header's scale.
struct Strip {
  std::span<const Lanes> weights;
  std::span<const Lanes> carried;  // What the errors of earlier columns add to each bracket of the metric.
  ErrorMetric metric;              // From the strip's first column on.
  std::span<Lanes> errors;         // Receives each weight less its encoded value.
  std::span<uint8_t* const> rows;  // Receive the blocks. Lanes beyond these are dropped.
};

// Returns the cost. Not for several threads at once.
using FeedbackEncoder = std::function<double(const Strip& strip)>;

// Empty for a float format.
FeedbackEncoder make_feedback_encoder(Format format, const Header& header);

}  // namespace nibble
