// The block-scaled product of NVFP4 values: one instruction on sm_120a, and an emulation of it everywhere else.
//
// With g = lane / 4 and q = lane mod 4, a register holds eight E2M1 codes, lowest nibble first. a[0] and a[1] are
// columns 8q to 8q + 7 of rows g and g + 8, b[0] is the same of token g, and the others lie 32 columns further on.
// Byte i of a word of scales is the E4M3 scale of columns 16i to 16i + 15. `a_scales` are those of row g + 8 · (q mod
// 2), and `b_scales` those of token g.
#pragma once

#include <cuda_bf16.h>

#include "backends/cuda/ptx/mma.cuh"

namespace nibble::cuda {

namespace detail {

// Codes i and i + 4 times their scale, which is exact in bfloat16. Both kinds of bits are only shifted into place, and
// a power of two makes up for each exponent's bias.
__device__ inline uint32_t scaled_pair(uint32_t codes, int i, uint32_t scales, int run) {
  const auto value = [](uint32_t bits, float shortfall) {
    return __hmul2(reinterpret_cast<const __nv_bfloat162&>(bits), __float2bfloat162_rn(shortfall));
  };
  const uint32_t two = codes >> 4 * i;
  const __nv_bfloat162 pair = __hmul2(value((two & 0x00070007) << 6 | (two & 0x00080008) << 12, 0x1p126F),
                                      value((scales >> 8 * run & 0x7f) * 0x00100010, 0x1p120F));
  return reinterpret_cast<const uint32_t&>(pair);
}

// It takes the scales from the lanes that the instruction reads. Inlined 64 times, it would take long to compile.
__device__ __noinline__ inline float4 emulate_nvfp4(float4 before, uint4 a, uint2 b, uint32_t a_scales,
                                                    uint32_t b_scales) {
  const uint32_t upper = __shfl_sync(kAllLanes, a_scales, 0, 4), lower = __shfl_sync(kAllLanes, a_scales, 1, 4);
  const uint32_t token = __shfl_sync(kAllLanes, b_scales, 0, 4);
  const int run = lane_index() % 4 / 2;
  float sums[4] = {before.x, before.y, before.z, before.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t weights[4] = {scaled_pair(a.x, i, upper, run), scaled_pair(a.y, i, lower, run),
                                 scaled_pair(a.z, i, upper, run + 2), scaled_pair(a.w, i, lower, run + 2)};
    add_bf16(sums, weights, scaled_pair(b.x, i, token, run), scaled_pair(b.y, i, token, run + 2));
  }
  return {sums[0], sums[1], sums[2], sums[3]};
}

}  // namespace detail

// sums (16 × 8) += a (16 × 64) · b (64 × 8).
__device__ __forceinline__ void add_nvfp4(float (&sums)[4], const uint32_t (&a)[4], uint32_t a_scales, uint2 b,
                                          uint32_t b_scales) {
#ifdef __CUDA_ARCH_FEAT_SM120_ALL
  asm volatile(
      "mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue4m3 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, {%10}, {0, 0}, {%11}, {0, 0};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y), "r"(a_scales), "r"(b_scales));
#else
  const float4 after =
      detail::emulate_nvfp4({sums[0], sums[1], sums[2], sums[3]}, {a[0], a[1], a[2], a[3]}, b, a_scales, b_scales);
  sums[0] = after.x, sums[1] = after.y, sums[2] = after.z, sums[3] = after.w;
#endif
}

}  // namespace nibble::cuda
