// The set of kernels that this unit is compiled for. cmake/cuda.cmake lists the units that may ask.
#pragma once

#include "backends/cuda/card.h"

namespace nibble::cuda {

constexpr bool kHopper = NIBBLE_FOR_HOPPER;
constexpr KernelSet kKernelSet = kHopper ? KernelSet::kHopper : KernelSet::kPortable;
constexpr int kSharedLimit = shared_limit(kKernelSet);

}  // namespace nibble::cuda
