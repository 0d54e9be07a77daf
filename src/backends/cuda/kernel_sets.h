#pragma once

#include "backends/cuda/built.h"
#include "backends/cuda/card.h"

namespace nibble::cuda {

// Returns visitor.template operator()<card.kernels()>(), and names no set that this build lacks.
template <typename Visitor>
decltype(auto) visit_kernels(const Card& card, Visitor&& visitor) {
  constexpr KernelSet kUsual = NIBBLE_PORTABLE_KERNELS ? KernelSet::kPortable : KernelSet::kHopper;
  if constexpr (NIBBLE_HOPPER_KERNELS && kUsual != KernelSet::kHopper) {
    if (card.kernels() == KernelSet::kHopper) return visitor.template operator()<KernelSet::kHopper>();
  }
  return visitor.template operator()<kUsual>();
}

}  // namespace nibble::cuda
