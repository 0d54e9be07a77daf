// How single threads copy, wait and hand each other data, on any card.
#pragma once

#include <cstdint>

#include "backends/cuda/card.h"

namespace nibble::cuda {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ inline uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// A wait that outlasts its patience stops the kernel, which the host reports as a device error.
template <typename Ready>
__device__ __forceinline__ void spin_until(Ready ready, uint32_t patience_seconds = kPatienceSeconds) {
  if (ready()) return;
  const auto seconds = [] { return static_cast<uint32_t>(nanoseconds() >> 30); };
  const uint32_t start = seconds();
  while (!ready()) {
    if (seconds() - start > patience_seconds) __trap();
  }
}

// A counter through which blocks hand each other their writes.
__device__ inline void increment_release(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
__device__ inline uint32_t load_acquire(const uint32_t* counter) {
  uint32_t count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Data that a reader polls while its writer runs. Each word arrives whole.
__device__ inline void store_relaxed(void* global, uint2 words) {
  asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};" ::"l"(global), "r"(words.x), "r"(words.y));
}
__device__ inline uint4 load_relaxed(const void* global) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(global));
  return words;
}

// One thread's copy of 4 or 16 bytes, or of zeros if the source does not exist. `wait_for_copies` completes it.
template <int kBytes = 16>
__device__ inline void copy_async(void* shared, const void* global, bool exists) {
  const uint32_t target = shared_address(shared), bytes = exists ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(global), "r"(bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(global), "r"(bytes) : "memory");
  }
}
// A copy of 16 bytes to a shared address, which leaves them alone unless the condition holds.
__device__ inline void copy_async_if(bool condition, uint32_t shared, const void* global) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16;}" ::"r"(+condition),
               "r"(shared), "l"(global)
               : "memory");
}
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }
__device__ inline void prefetch_nearby(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }

// Synchronises `threads` threads of a block on hardware barrier `id`, from 1 to 15.
__device__ inline void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
// Counts towards such a barrier without waiting.
__device__ inline void arrive_at(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace nibble::cuda
