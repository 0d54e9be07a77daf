// One lane's view of a tile, which is that of the A operand of a matrix instruction. With g = lane / 4 and
// q = lane mod 4, a lane has 32 pairs of weights: pair j is in row 2g + j mod 2, at columns 8 · (j / 2) + 2q and the
// next. Pairs 4s to 4s + 3 are the fragment of slice s, the 16 columns that one instruction multiplies.
#pragma once

#include <cuda_bf16.h>

#include <bit>

#include "backends/cuda/warp.cuh"
#include "backends/cuda/weights/packed.h"
#include "formats/blocks.h"

namespace nibble::cuda {

constexpr int kTileSlices = kTileCols / 16;
constexpr int kLanePairs = 4 * kTileSlices;

__device__ inline int quad_index() { return lane_index() / 4; }
__device__ inline int pair_col(int pair) { return pair / 2 * 8 + lane_index() % 4 * 2; }

// A lane's two rows in their file layout, for packing. Columns count from the tile's first.
template <typename F>
struct LaneSource {
  const uint8_t* rows[2];  // Null past the matrix's last row.
  const uint8_t* zeros;    // A block that decodes to zeros.
  int first_col;
  int cols;

  __device__ const typename F::Block& block(int row, int col) const {
    const bool inside = rows[row] && first_col + col < cols;
    return inside ? blocks_at<F>(rows[row])[(first_col + col) / F::kWeights] : *blocks_at<F>(zeros);
  }
  __device__ int index(int col) const { return (first_col + col) % F::kWeights; }
  __device__ int group(int col) const { return index(col) / F::kGroup; }
  __device__ uint32_t code(int pair, int element) const {
    const auto& source = block(pair % 2, pair_col(pair));
    const int code = F::code(source, index(pair_col(pair) + element));
    // GQH's levels are symmetric, so the sign of a block's scale moves into its codes.
    if constexpr (HasGrids<F>) return source.d.bits & 0x80 ? (1 << F::kBits) - 1 - code : code;
    return code;
  }
  __device__ uint32_t codebook_row(int pair) const {
    return F::index(block(pair % 2, pair_col(pair)), index(pair_col(pair)) / F::kVector);
  }
  __device__ uint32_t sign(int pair, int element) const {
    const int first = index(pair_col(pair));
    return bits(F::signs(block(pair % 2, pair_col(pair)), first / 8), first % 8 + element, 1);
  }
};

// kCount words for each lane, stored as vectors that interleave the lanes so that loads are free of bank conflicts.
template <int kCount>
struct LaneWords {
  static_assert(kCount % 2 == 0);
  static constexpr int kBytes = kCount * 128;

  uint32_t words[kCount];

  __device__ uint32_t& operator[](int index) { return words[index]; }
  __device__ uint32_t operator[](int index) const { return words[index]; }

  __device__ void load(const uint8_t* tile, uint32_t lane) {
#pragma unroll
    for (int i = 0; i + 4 <= kCount; i += 4) {
      const uint4 vector = reinterpret_cast<const uint4*>(tile + i * 128)[lane];
      words[i] = vector.x, words[i + 1] = vector.y, words[i + 2] = vector.z, words[i + 3] = vector.w;
    }
    if constexpr (kCount % 4 == 2) {
      const uint2 vector = reinterpret_cast<const uint2*>(tile + kBytes - 256)[lane];
      words[kCount - 2] = vector.x, words[kCount - 1] = vector.y;
    }
  }
  __device__ void store(uint8_t* tile) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int vector_words = i < kCount / 4 * 4 ? 4 : 2;
      reinterpret_cast<uint32_t*>(tile + i / 4 * 512)[lane_index() * vector_words + i % 4] = words[i];
    }
  }
};

// Pairs of bfloat16 values, and their bits.
using Pair = __nv_bfloat162;
__device__ inline Pair as_pair(uint32_t word) { return reinterpret_cast<const Pair&>(word); }
__device__ inline uint32_t as_word(Pair pair) { return reinterpret_cast<const uint32_t&>(pair); }
__device__ inline Pair both(Pair pair, int half) { return half ? __high2bfloat162(pair) : __low2bfloat162(pair); }

// (word & mask) | rest in one instruction; the compiler takes two when both are constants.
__device__ inline uint32_t masked_or(uint32_t word, uint32_t mask, uint32_t rest) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(rest));
  return result;
}

// Likewise (ones & mask) | (zeros & ~mask).
__device__ inline uint32_t select_bits(uint32_t mask, uint32_t ones, uint32_t zeros) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(result) : "r"(ones), "r"(mask), "r"(zeros));
  return result;
}

// The bits of (128, 128). Small integers placed in its mantissas add to it, which converts them for free.
constexpr uint32_t kPair128 = 0x43004300;
constexpr uint32_t kEachHalf = 0x00010001;

// E4M3 magnitudes in bits 4 to 10 of each half, read as bfloat16, are too small by this factor; subnormals too.
constexpr float kE4m3Shortfall = 0x1p120F;

}  // namespace nibble::cuda
