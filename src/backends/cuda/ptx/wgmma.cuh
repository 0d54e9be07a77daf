// Hopper's warpgroup matrix instructions, over CuTe's wrappers.
#pragma once

#include <cstdint>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "backends/cuda/ptx/bulk.cuh"

namespace nibble::cuda {

namespace gmma = cute::SM90::GMMA;

// Names an operand in shared memory whose layout is swizzled_offset's, in a tile aligned to 1,024 bytes. Adding
// bytes / 16 moves it along. `slab_bytes` matters only to transposed operands of more than 64 columns.
__device__ inline uint64_t swizzled_descriptor(const void* shared, uint32_t slab_bytes = 16) {
  constexpr uint64_t kEightRows = 1024 / 16, kSwizzle128 = 1;
  return (shared_address(shared) >> 4 & 0x3fff) | slab_bytes >> 4 << 16 | kEightRows << 32 | kSwizzle128 << 62;
}

// sums += A · B for one of CuTe's instructions, given its operands in order.
template <typename Instruction, int kSums, typename Sum, typename... Operands>
__device__ __forceinline__ void wgmma(Sum* sums, Operands... operands) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) { Instruction::fma(operands..., sums[kIndex]...); }
  (std::make_integer_sequence<int, kSums>{});
}

// The bfloat16 product of 64 × 16 weights in registers with kTokens rows in shared memory.
template <int kTokens>
__device__ __forceinline__ void wgmma_bf16(float (&sums)[kTokens / 2], const uint32_t (&a)[4], uint64_t b) {
  constexpr auto kK = gmma::Major::K;
  const auto run = [&]<typename Instruction>(Instruction) {
    wgmma<Instruction, kTokens / 2>(sums, a[0], a[1], a[2], a[3], b);
  };
  if constexpr (kTokens == 8) run(gmma::MMA_64x8x16_F32BF16BF16_RS<kK, kK>{});
  if constexpr (kTokens == 16) run(gmma::MMA_64x16x16_F32BF16BF16_RS<kK, kK>{});
  if constexpr (kTokens == 32) run(gmma::MMA_64x32x16_F32BF16BF16_RS<kK, kK>{});
  if constexpr (kTokens == 64) run(gmma::MMA_64x64x16_F32BF16BF16_RS<kK, kK>{});
}

// The int8 product of 64 × 32 weights in registers with kTokens rows in shared memory, added to the first sums. They
// wrap around.
template <int kTokens>
__device__ __forceinline__ void wgmma_int8(uint32_t* sums, const uint32_t (&a)[4], uint64_t b) {
  const auto run = [&]<typename Instruction>(Instruction) {
    wgmma<Instruction, kTokens / 2>(sums, a[0], a[1], a[2], a[3], b);
  };
  if constexpr (kTokens == 64) run(gmma::MMA_64x64x32_S32S8S8_RS_TN{});
  if constexpr (kTokens == 128) run(gmma::MMA_64x128x32_S32S8S8_RS_TN{});
  if constexpr (kTokens == 192) run(gmma::MMA_64x192x32_S32S8S8_RS_TN{});
  if constexpr (kTokens == 256) run(gmma::MMA_64x256x32_S32S8S8_RS_TN{});
}

// Stops the compiler from moving uses of registers across the start or the end of asynchronous products.
template <typename T, int kCount>
__device__ __forceinline__ void pin(T (&registers)[kCount]) {
  if constexpr (!kHopper) return;
  // Not a loop: nvcc sometimes leaves one rolled despite the pragma, and the array then moves to local memory.
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) { (cute::warpgroup_fence_operand(registers[kIndex]), ...); }
  (std::make_integer_sequence<int, kCount>{});
}

// A group of products lies between the first two calls, and the third waits until at most kRunning groups are left.
// The products that stand in for wgmma on other cards are done on return, so there these do nothing.
__device__ __forceinline__ void begin_group() {
  if constexpr (kHopper) cute::warpgroup_arrive();
}
__device__ __forceinline__ void end_group() {
  if constexpr (kHopper) cute::warpgroup_commit_batch();
}
template <int kRunning = 0>
__device__ __forceinline__ void await_groups() {
  if constexpr (kHopper) cute::warpgroup_wait<kRunning>();
}

// A warpgroup hands registers back, or takes those that others have handed back. Only Hopper can.
template <int kRegisters>
__device__ inline void shrink_registers() {
  if constexpr (kHopper) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ inline void grow_registers() {
  if constexpr (kHopper) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace nibble::cuda
