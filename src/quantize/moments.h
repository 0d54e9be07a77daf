// The first pass of a calibration: run the text through the source, block by block, and record what each matrix
// multiplies. Nothing here depends on the formats, so one pass serves files of every size.
#pragma once

#include <string>
#include <vector>

#include "quantize/calibration.h"

namespace nibble {

// Of the input x that some matrices share.
struct Moments {
  std::vector<std::string> matrices;
  Matrix products;  // F32: the mean of x xᵀ, as Gram::triangle lays it out.
  Matrix largest;   // F32: each channel's largest magnitude.
};

// Does whatever part of the pass the work folder lacks. Throws InvalidInput if activations are not finite.
void record_moments(const Calibration& calibration);

// In the order of BlockRunner::inputs.
std::vector<Moments> read_moments(const Calibration& calibration, int block);

}  // namespace nibble
