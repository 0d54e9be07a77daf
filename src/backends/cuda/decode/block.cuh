// A block of the decode kernel: its shared memory, and what its workers carry from task to task.
#pragma once

#include <algorithm>

#include "backends/cuda/decode/stream.cuh"
#include "backends/cuda/decode/tasks.h"
#include "backends/cuda/weights/codes.cuh"
#include "core/config.h"

namespace nibble::cuda::decode {

// The warps that compute. Each owns one tile of a band.
constexpr int kWorkerWarps = kBandTiles;
constexpr int kWorkers = kWorkerWarps * 32;

template <int kWidth>
struct Shared {
  static constexpr int kOperandBytes = kWidth * kTileCols * 2;
  // Without Hopper's room, DeltaNet's need decides, and the operand takes what the table leaves of it.
  static constexpr int kScratchBytes =
      kHopper ? PairTable::kBytes + (kWidth <= 16 ? 8 : 4) * kOperandBytes : (kWidth == 8 ? 43776 : 57344);
  static constexpr int kOperandSlots = std::min(kHopper ? 8 : 4, (kScratchBytes - PairTable::kBytes) / kOperandBytes);
  static constexpr int kTaskSlots = kHopper ? 8 : 4;

  struct Order {
    Task task;
    Share share;
  };

  static constexpr int kBookkeepingBytes =
      round_up(kTaskSlots * (sizeof(Order) + 4 * sizeof(Barrier)), 128) + 512 + 128;
  // All that is left of shared memory: the more that streams in while tasks wait for each other, the better.
  using Stream = decode::Stream<kSharedLimit - kScratchBytes - kBookkeepingBytes>;

  // Other tasks take these two as scratch.
  alignas(1024) uint8_t table[PairTable::kBytes];
  uint8_t operands[kScratchBytes - PairTable::kBytes];

  Stream stream;  // Whatever depends on no task of this launch: weights and cache pages.
  Order orders[kTaskSlots];
  Barriers<kTaskSlots> order_landed;
  Barriers<kTaskSlots> order_released;
  Barriers<kTaskSlots> inputs_ready;  // Every block has finished the task before, unless that is an express product.
  Barriers<kTaskSlots> work_done;     // This block's workers have finished the task.
  uint32_t entries_read;              // Of the stream, after the latest attention.

  __device__ Order& order(uint32_t task) { return orders[task % kTaskSlots]; }
  __device__ uint8_t* operand(uint32_t entry) { return operands + entry % kOperandSlots * kOperandBytes; }
};

__device__ inline bool injected(const Launch& launch, Fault fault) { return NIBBLE_FAULTS && launch.fault == fault; }

// The blocks' copiers together bring an array, if there is one, into the L2 cache: a task that met it in memory would
// keep every other block waiting.
__device__ inline void prefetch_share(const float* values, uint32_t count) {
  constexpr uint32_t kPiece = 512;
  if (!values) return;
#pragma unroll 1
  for (uint32_t first = blockIdx.x * kPiece; first < count; first += gridDim.x * kPiece) {
    prefetch(values + first, round_up(min(kPiece, count - first) * 4, 16));
  }
}

template <int kWidth>
struct Worker {
  const Launch& launch;
  Shared<kWidth>& shared;
  typename Shared<kWidth>::Stream::Reader stream{shared.stream};
  uint32_t task = 0;

  __device__ static int warp() { return __shfl_sync(kAllLanes, thread_index() / 32, 0); }
  // Numbers the grid's warps so that a few items land on as many multiprocessors as possible.
  __device__ static int first_item() { return warp() * gridDim.x + blockIdx.x; }
  __device__ static int item_stride() { return kWorkerWarps * gridDim.x; }
  __device__ static void sync() { sync_threads(1, kWorkers); }

  template <typename Scratch>
  __device__ Scratch& scratch() {
    static_assert(sizeof(Scratch) <= Shared<kWidth>::kScratchBytes);
    return reinterpret_cast<Scratch&>(shared);
  }

  // A warp with nothing to do in a task need not call this. What comes before it is off the critical path, so tasks
  // work out their addresses and load their parameters first.
  __device__ void wait_for_inputs() const { shared.inputs_ready.wait(task); }
};

}  // namespace nibble::cuda::decode
