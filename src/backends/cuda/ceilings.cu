#include <algorithm>

#include "backends/cuda/ceilings.h"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/ptx/wgmma.cuh"
#include "core/random.h"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kTokens = 64;
constexpr int kProducts = 1 << 16;

// Zeros would flatter both figures, since they draw less power. Each half is a bfloat16 near 1 or -1.
__device__ uint32_t random_pair(uint64_t index) { return (random_bits(1, index) & 0x80ff80ff) | 0x3f003f00; }

__global__ void fill(uint32_t* words, int64_t count) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) words[i] = random_pair(i);
}

__global__ void read(uint4* vectors, int64_t count) {
  uint32_t mixed = 0;
#pragma unroll 8
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    const uint4 vector = __ldcs(vectors + i);
    mixed |= vector.x | vector.y | vector.z | vector.w;
  }
  if (mixed == 0) vectors->x = 0;
}

__global__ void __launch_bounds__(kThreads) multiply(float* out) {
  __shared__ __align__(1024) uint32_t tile[kTokens * 32];
  for (int i = threadIdx.x; i < kTokens * 32; i += kThreads) tile[i] = random_pair(i);
  fence_async_shared();
  __syncthreads();
  const uint32_t a[4] = {tile[threadIdx.x], tile[kThreads + threadIdx.x], tile[2 * kThreads + threadIdx.x],
                         tile[3 * kThreads + threadIdx.x]};
  float sums[kTokens / 2];  // They differ, or the compiler would work out only some.
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) sums[i] = i;
  for (int done = 0; done < kProducts; done += 16) {
    begin_group();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if constexpr (kHopper) {
        wgmma_bf16<kTokens>(sums, a, swizzled_descriptor(tile) + i % 4 * 2);
      } else {
#pragma unroll
        for (auto& four : reinterpret_cast<float(&)[kTokens / 8][4]>(sums)) add_bf16(four, a, a[i % 4], a[0]);
      }
    }
    end_group();
    await_groups();
    pin(sums);
  }
  float total = 0;
#pragma unroll
  for (const float sum : sums) total += sum;
  out[threadIdx.x] = total;
}

double least_seconds(auto launch) {
  const TimedEvent start, end;
  float least = INFINITY;
  for (int run = 0; run < 5; ++run) {
    float ms = 0;
    check(cudaEventRecord(start));
    launch();
    check(cudaGetLastError());
    check(cudaEventRecord(end));
    check(cudaEventSynchronize(end));
    check(cudaEventElapsedTime(&ms, start, end));
    least = std::min(least, ms);
  }
  return least * 1e-3;
}

}  // namespace

template <>
Ceilings measure_ceilings<kKernelSet>(const Card& card) {
  constexpr int64_t kBytes = int64_t{2} << 30;
  Arena arena(kBytes);
  auto* words = arena.take<uint32_t>(kBytes / 4);
  const int blocks = card.multiprocessors;
  fill<<<4 * blocks, kThreads>>>(words, kBytes / 4);
  const double reading =
      least_seconds([&] { read<<<4 * blocks, kThreads>>>(reinterpret_cast<uint4*>(words), kBytes / 16); });
  const double multiplying = least_seconds([&] { multiply<<<blocks, kThreads>>>(reinterpret_cast<float*>(words)); });
  const double operations = 2.0 * 64 * kTokens * 16 * kProducts * (kThreads / 128) * blocks;
  return {kBytes / reading, operations / multiplying};
}

}  // namespace nibble::cuda
