// From the integer sums of either kernel to floats. Sum 4j + 2r + t is row r and token 8j + t, counting from the lane's
// first.
#pragma once

#include "backends/cuda/prompt/operand.h"
#include "backends/cuda/weights/int8.cuh"

namespace nibble::cuda::product {

// A lane holds eight sums for each batch of 16 tokens, whose four multipliers are neighbours.
constexpr int kBatchTokens = 16;
constexpr int kBatchSums = kBatchTokens / 2;
constexpr int kChunkBatches = kChunkTokens / kBatchTokens;

__device__ __forceinline__ void rescale_batch(uint32_t* sums, uint4 four) {
  const uint32_t multipliers[2][2] = {{four.x, four.y}, {four.z, four.w}};
#pragma unroll
  for (int i = 0; i < kBatchSums; ++i) sums[i] *= multipliers[i / 4][i % 2];
}

// The factors that to_floats leaves to the lane's two rows.
__device__ __forceinline__ float2 row_steps(const Int8Matrix& matrix, Pair inverses) {
  const auto step = [&](float inverse) {
    return inverse == 0 ? 0 : fast_inverse(inverse) * fast_inverse(kRunCols * matrix.denominator);
  };
  return {step(inverses.x), step(inverses.y)};
}

template <int kSums>
__device__ __forceinline__ void to_floats(const Operand& operand, const uint32_t (&sums)[kSums], int first_token,
                                          float (&y)[kSums]) {
  const auto* scales = reinterpret_cast<const float4*>(operand.scales + first_token) + lane_index() % 4;
#pragma unroll
  for (int i = 0; i < kSums; i += 4) {
    const float4 two = scales[i];
    const TokenScale tokens[2] = {{two.x, two.y}, {two.z, two.w}};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      y[i + k] = fmaf(static_cast<int32_t>(sums[i + k]), tokens[k % 2].unit, tokens[k % 2].offset);
    }
  }
}

}  // namespace nibble::cuda::product
