// A linear operator's input, normalised, rounded and laid out for the tensor cores.
#pragma once

#include "backends/cuda/prompt/rows.h"
#include "backends/cuda/runtime.h"
#include "backends/cuda/weights/packed.h"

namespace nibble::cuda {

// The tokens that one instruction multiplies.
constexpr int kChunkTokens = 64;

enum class Arithmetic { kBf16, kInt8, kNvfp4 };

// One step of a chunk for the block-scaled instruction. Each run of 16 columns has a scale and two words of codes.
struct Nvfp4Chunk {
  uint32_t codes[kChunkTokens][kTileCols / 8];
  uint8_t scales[kChunkTokens][kTileCols / 16];

  // Lane q of a quad reads words 4q to 4q + 3.
  NIBBLE_HOST_DEVICE static constexpr int word(int run, int half) { return (run % 2 * 2 + half) * 4 + run / 2; }
  // The column of its run that a nibble holds.
  NIBBLE_HOST_DEVICE static constexpr int col(int half, int nibble) {
    return half * 2 + nibble % 2 + nibble / 2 % 2 * 8 + nibble / 4 * 4;
  }
};

NIBBLE_HOST_DEVICE constexpr int chunk_bytes(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::kNvfp4) return sizeof(Nvfp4Chunk);
  return kChunkTokens * kTileCols * (arithmetic == Arithmetic::kBf16 ? 2 : 1);
}

// In int8, the columns of a group share a multiplier.
constexpr int kGroupSteps = 4;
constexpr int kGroupCols = kGroupSteps * kTileCols;

// An int8 value stands for itself, times its token's multiplier for its group, times its token's unit. Multipliers are
// integers, so a whole row's sum of products is an exact integer, in any order.
//
// They are also odd, so they have inverses modulo 2^32. A sum can therefore be held divided by the multiplier of the
// group at hand, and the tensor cores can add straight to it. After a group it is multiplied by one of these.
enum Plane {
  kToNextGroup,  // The group's multiplier over the next one's.
  kToUnits,      // The group's multiplier.
  kPlanes,
};

struct TokenScale {
  float unit;
  float offset;  // What kWeightOffset adds to a sum of products.
};

// For each step, each chunk's values in the layout of swizzled_offset or Nvfp4Chunk, so that one bulk copy fetches any
// run of chunks. The last chunk is filled up with rows of zeros.
struct Operand {
  Arithmetic arithmetic;
  int rows;
  int chunks;
  int steps;
  uint8_t* values;

  // Only for int8.
  int plane_rows;         // The stride of the multipliers.
  uint32_t* multipliers;  // [group][plane][chunk][multiplier_position]
  TokenScale* scales;

  NIBBLE_HOST_DEVICE uint8_t* chunk(int step, int index) const {
    return values + (int64_t{step} * chunks + index) * chunk_bytes(arithmetic);
  }
  NIBBLE_HOST_DEVICE int groups() const { return ceil_div(steps, kGroupSteps); }
  NIBBLE_HOST_DEVICE uint32_t* chunk_multipliers(int group, Plane plane, int index) const {
    return multipliers + (group * kPlanes + plane) * plane_rows + index * kChunkTokens;
  }
  // Lane q of a quad finds the four tokens whose sums it holds out of each 16 at 4q.
  NIBBLE_HOST_DEVICE static int multiplier_position(int token) {
    return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
  }
};

struct Preparation {
  const float* norm_weight;  // Padded with zeros; null if there is no norm.
  float epsilon;
  float float4_divisor;  // If not 0, values are first rounded to NVFP4 under this calibrated divisor.
};

void prepare_operand(const Rows& in, const Preparation& preparation, const Operand& operand, const Card& card,
                     cudaStream_t stream);

}  // namespace nibble::cuda
