// Packed weights as 8-bit integers, made on chip from the same tiles. They are turned first (ops/turn.h), and each row
// then has one step, which is 1 / inverse.
#pragma once

#include <cuda_runtime_api.h>

#include "backends/cuda/weights/packed.h"
#include "core/small_floats.h"
#include "ops/turn.h"

namespace nibble::cuda {

// In steps. It is taken from each weight before the turn and added back to the products. Integers turn back into whole
// multiples of twice as much, so no weight can come out as zero.
constexpr float kWeightOffset = 0.5F / kRunCols;

// GQH's levels are rounded to integers, N times their share of the largest.
enum class Denominator {
  kFull,     // N = 127.
  kOptimal,  // The N that rounds this grid best.
};

struct Int8Matrix : PackedMatrix {
  static constexpr int kExpandedTileBytes = kTileRows * kTileCols;

  float denominator;         // Of `levels`, which in GQH become float16 integers.
  const Bfloat16* inverses;  // Padded to whole bands.
};

// Matrices whose integers are to be written as tiles of their own, in the order that the tensor cores want them.
struct Expansion {
  static constexpr int kMaxMatrices = 4;

  Int8Matrix sources[kMaxMatrices];
  PackedMatrix targets[kMaxMatrices];
  int count;
};

// Everything but `inverses`. `format` is the matrix's own.
Int8Matrix describe_int8(const PackedMatrix& packed, Format format, const Header& header, Denominator denominator);

// These enqueue a kernel.
void measure_rows(const PackedMatrix& matrix, Bfloat16* inverses, cudaStream_t stream);
void expand(const Expansion& expansion, cudaStream_t stream);

}  // namespace nibble::cuda
