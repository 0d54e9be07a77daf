// Copies of whole tiles into shared memory, and the barriers that they complete on. On Hopper one thread hands a copy
// to the copy engine; elsewhere a warp makes it, 16 bytes to a lane.
#pragma once

#include <concepts>

#include "backends/cuda/ptx/copy.cuh"
#include "backends/cuda/ptx/kernel_set.cuh"
#include "backends/cuda/warp.cuh"

namespace nibble::cuda {

// The threads that make one copy together, which are the first of their warp.
constexpr int kCopiers = kHopper ? 1 : 32;

// An mbarrier. A phase ends when `count` threads have arrived and all expected bytes have landed.
class Barrier {
 public:
  __device__ void init(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }
  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }
  __device__ void arrive_for_warp() {
    __syncwarp();
    if constexpr (kHopper) {
      asm volatile(
          "{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(address())
          : "memory");
    } else {
      asm volatile(
          "{.reg .pred p; .reg .b32 lane; mov.u32 lane, %%laneid; setp.eq.u32 p, lane, 0;"
          "@p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(address())
          : "memory");
    }
  }
  __device__ void arrive_for_copiers() { kHopper ? arrive() : arrive_for_warp(); }
  // Only on Hopper.
  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  // The phase also waits for the asynchronous copies that this thread has started.
  __device__ void expect_own_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits for the end of the phase with this number; only its parity matters.
  __device__ void wait(uint32_t phase) const {
    if constexpr (kHopper) {
      asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(
                       address()),
                   "r"(phase % 2)
                   : "memory");
    } else {
      asm volatile(
          "{.reg .pred p; again: mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1; @!p nanosleep.u32 %2;"
          "@!p bra again;}" ::"r"(address()),
          "r"(phase % 2), "n"(kNapNanoseconds)
          : "memory");
    }
  }
  // The same, with spin_until's time limit.
  __device__ void wait_or_fail(uint32_t phase, uint32_t seconds) const {
    spin_until([&] { return ends_soon(phase); }, seconds);
  }
  // Whether that phase has ended, without waiting.
  __device__ bool ended(uint32_t phase) const {
    uint32_t result;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(result)
                 : "r"(address()), "r"(phase & 1)
                 : "memory");
    return result != 0;
  }
  __device__ uint32_t address() const { return shared_address(&word_); }

 private:
  // Only Hopper's barriers put a waiting warp to sleep. Without a nap it would take the others' issue slots.
  static constexpr int kNapNanoseconds = 20;

  __device__ bool ends_soon(uint32_t phase) const {
    if constexpr (kHopper) {
      uint32_t result;
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                   : "=r"(result)
                   : "r"(address()), "r"(phase % 2)
                   : "memory");
      return result != 0;
    } else {
      if (ended(phase)) return true;
      __nanosleep(10 * kNapNanoseconds);
      return false;
    }
  }

  uint64_t word_;
};

// Orders this thread's ordinary accesses with those of Hopper's copy engine and tensor cores.
__device__ inline void fence_async_shared() {
  if constexpr (kHopper) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
__device__ inline void fence_async_global() {
  if constexpr (kHopper) asm volatile("fence.proxy.async.global;" ::: "memory");
}

// L2 policies, as createpolicy encodes them for a whole access. Only bulk copies heed them.
enum class Reuse : uint64_t { kLikely = 0x1000000000000000, kNone = 0x12f0000000000000 };

// Only on Hopper. The caller tells the barrier to expect the bytes.
__device__ inline void bulk_copy(void* shared, const void* global, uint32_t bytes, Barrier& barrier,
                                 Reuse reuse = Reuse::kLikely) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(barrier.address()), "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

// Addresses and size are multiples of 16.
struct Transfer {
  void* shared;
  const void* global;
  uint32_t bytes;
  Reuse reuse = Reuse::kLikely;
};

__device__ __forceinline__ void copy_by_warp(const Transfer& transfer) {
  constexpr uint32_t kWarpBytes = 32 * 16, kDepth = 8;
  const uint32_t own = lane_index() * 16;
  uint32_t target = shared_address(transfer.shared) + own;
  const uint8_t* source = static_cast<const uint8_t*>(transfer.global) + own;
  int left = transfer.bytes;
#pragma unroll 1
  for (; left >= kDepth * kWarpBytes; left -= kDepth * kWarpBytes) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i, target += kWarpBytes, source += kWarpBytes) copy_async_if(true, target, source);
  }
  left -= own;
#pragma unroll
  for (int i = 0; i < kDepth * kWarpBytes; i += kWarpBytes) copy_async_if(i < left, target + i, source + i);
}

// The copiers start these transfers. It counts as one arrival at the barrier, whose phase waits for them to land.
__device__ __forceinline__ void fetch(Barrier& barrier, const std::same_as<Transfer> auto&... transfers) {
  if constexpr (kHopper) {
    barrier.arrive_expecting((transfers.bytes + ...));
    (bulk_copy(transfers.shared, transfers.global, transfers.bytes, barrier, transfers.reuse), ...);
  } else {
    (copy_by_warp(transfers), ...);
    barrier.expect_own_copies();
    barrier.arrive_for_warp();
  }
}

// Copiers must not exit before their own copies have landed.
__device__ inline void finish_fetching() {
  if constexpr (!kHopper) wait_for_copies();
}

// The copiers bring these bytes into L2. The address and the size are multiples of 16.
__device__ inline void prefetch(const void* global, uint32_t bytes) {
  if constexpr (kHopper) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
  } else {
    constexpr uint32_t kLineBytes = 128;
    const uint32_t own = lane_index() * kLineBytes;
#pragma unroll 1
    for (uint32_t first = 0; first < bytes; first += 32 * kLineBytes) {
      prefetch(static_cast<const uint8_t*>(global) + min(first + own, bytes - 1));
    }
  }
}

}  // namespace nibble::cuda
