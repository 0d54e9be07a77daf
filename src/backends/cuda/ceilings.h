#pragma once

#include "backends/cuda/runtime.h"

namespace nibble::cuda {

// How fast the card reads its memory, and multiplies random bfloat16 values that are already on the chip.
template <KernelSet kSet>
Ceilings measure_ceilings(const Card& card);

}  // namespace nibble::cuda
