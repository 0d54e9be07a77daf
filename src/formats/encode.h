#pragma once

#include "formats/matrix.h"

namespace nibble {

// False for Q4_1, Q5_1, MXFP4 and the IQ3 types, which are only read.
bool can_encode(Format format);
void check_can_encode(Format format);  // Throws InvalidInput.

// The leading grids that integer kernels can use. The smallest level of the others is under 1/127 of the largest, and
// would round to zero or far off in int8.
int usable_grids(Format format);

// The header that `encode` gives a format with blocks. It checks the weights in the same way.
Header choose_header(const Matrix& source, Format format);

// The weights of `source` in another format, with the scales and the grid that give the least squared error among
// those searched. Runs on all cores, and gives the same bytes on every CPU. A row must be a whole number of blocks.
// Throws InvalidInput for a weight that is not finite, or is beyond 65504 for a format other than F32 and BF16, and for
// a format that cannot be encoded.
Matrix encode(const Matrix& source, Format format);

}  // namespace nibble
