// The turn that weights and activations take before they are rounded for Rounding::kInt8Rows. Each run of kRunCols
// columns is multiplied by one Hadamard matrix. That leaves a product as it was, times kRunCols, and spreads an outlier
// over its run.
#pragma once

#include <cstdint>

#include "core/math.h"

namespace nibble {

constexpr int kRunCols = 16;

// Whether a run's column enters its turned value `index` negated. The term in the column alone keeps a run of equal
// values from piling up in one.
NIBBLE_HOST_DEVICE constexpr uint32_t hadamard_negates(int col, int index) {
  constexpr uint32_t kParities = 0x6996;
  return kParities >> ((col & index) ^ (col & col >> 1 & 5)) & 1;
}

}  // namespace nibble
