// What the blocks of a cluster do to each other's shared memory. Addresses name the same place in every block.
#pragma once

#include "backends/cuda/ptx/bulk.cuh"

namespace nibble::cuda {

// True in one lane of the warp. Unlike a test of the lane's number, it lets the compiler keep to uniform registers.
__device__ inline bool elected() {
  uint32_t result;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(result));
  return result != 0;
}

// All threads of the cluster take part. It orders no memory.
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Makes initialised barriers visible to the cluster, at its next synchronisation.
__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

__device__ inline void arrive_in_block(Barrier& barrier, int rank) {
  asm volatile(
      "{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there];}" ::
          "r"(barrier.address()),
      "r"(rank)
      : "memory");
}

// A bulk copy that one read of L2 delivers to the first `blocks` blocks, and counts on the barrier of each.
__device__ inline void bulk_multicast(void* shared, const void* global, uint32_t bytes, Barrier& barrier, int blocks) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
      "%4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(barrier.address()), "h"(static_cast<uint16_t>((1 << blocks) - 1))
      : "memory");
}

}  // namespace nibble::cuda
