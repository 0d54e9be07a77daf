// Small arithmetic that kernels share. Reductions have a fixed order, and every lane gets the same bits.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

namespace nibble::cuda {

constexpr unsigned kAllLanes = 0xffffffff;
constexpr float kLog2E = 1.44269504F;

// Keys are integers in the order of their scores, which must not be NaN or −0.
__device__ inline uint32_t key_of(float score) {
  const uint32_t word = __float_as_uint(score);
  return word >> 31 ? ~word : word | 1U << 31;
}
__device__ inline float score_of(uint32_t key) { return __uint_as_float(key >> 31 ? key ^ 1U << 31 : ~key); }

// threadIdx.x, but hidden from the optimiser. In a persistent kernel it would otherwise work out every value that
// follows from the index ahead of the outermost loop, and hold them all in registers.
__device__ inline uint32_t thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
}
// The same, in a form that the assembler holds in a register; the plain one it reads again at every use.
__device__ inline uint32_t held_thread_index() {
  const uint32_t index = __shfl_sync(kAllLanes, thread_index(), thread_index());
  __builtin_assume(index < 1024);
  return index;
}
__device__ inline int lane_index() { return thread_index() % 32; }

// Over each run of kLanes lanes.
template <int kLanes = 32>
__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int kLanes = 32>
__device__ inline float warp_max(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// One instruction; exact at 0, and 0 at −∞.
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ inline float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ inline float sigmoid(float x) { return fast_inverse(1 + fast_exp2(-kLog2E * x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }
__device__ inline float softplus(float x) { return x > 20 ? x : log1pf(__expf(x)); }

__device__ inline uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
__device__ inline float2 unpack_bf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// Saturates.
__device__ inline uint32_t pack_f16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
__device__ inline float2 unpack_f16(uint32_t pair) { return __half22float2(reinterpret_cast<const __half2&>(pair)); }

// Two bytes of the 8-bit cache as float16; `selector` picks them, and gives each the high byte at index 4.
// Under the high byte 0x64, a byte reads as the float16 value 1,024 plus itself.
__device__ inline uint32_t widen(uint32_t bytes, uint32_t selector, __half2 scale) {
  const uint32_t biased = __byte_perm(bytes, 0x64, selector);
  const __half2 pair = __hmul2(__hsub2(reinterpret_cast<const __half2&>(biased), __float2half2_rn(1024 + 128)), scale);
  return reinterpret_cast<const uint32_t&>(pair);
}

// Element by element. These never contract, so a value's bits do not depend on the code around it.
__device__ inline float4 operator+(float4 a, float4 b) {
  return {__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y), __fadd_rn(a.z, b.z), __fadd_rn(a.w, b.w)};
}
__device__ inline float4 operator*(float4 a, float4 b) {
  return {__fmul_rn(a.x, b.x), __fmul_rn(a.y, b.y), __fmul_rn(a.z, b.z), __fmul_rn(a.w, b.w)};
}
__device__ inline float4 splat(float value) { return {value, value, value, value}; }
__device__ inline float4 operator*(float4 a, float b) { return a * splat(b); }
__device__ inline float4 fma(float4 a, float4 b, float4 c) {
  return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)};
}
__device__ inline float dot(float4 a, float4 b, float sum = 0) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}
__device__ inline float4 sigmoid(float4 x) { return {sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)}; }
__device__ inline float4 silu(float4 x) { return x * sigmoid(x); }

__device__ inline float4 load4(const float* source) { return *reinterpret_cast<const float4*>(source); }
__device__ inline void store4(float* target, float4 value) { *reinterpret_cast<float4*>(target) = value; }
__device__ inline uint2 pack_bf16(float4 value) { return {pack_bf16(value.x, value.y), pack_bf16(value.z, value.w)}; }
__device__ inline uint2 pack_f16(float4 value) { return {pack_f16(value.x, value.y), pack_f16(value.z, value.w)}; }
__device__ inline float4 join(float2 low, float2 high) { return {low.x, low.y, high.x, high.y}; }
__device__ inline float4 unpack_bf16(uint2 pairs) { return join(unpack_bf16(pairs.x), unpack_bf16(pairs.y)); }
__device__ inline float4 unpack_f16(uint2 pairs) { return join(unpack_f16(pairs.x), unpack_f16(pairs.y)); }

}  // namespace nibble::cuda
