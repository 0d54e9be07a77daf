// How a product's operand reaches shared memory, a stage at a time. The copiers bring it once the task before has
// been announced. Of an express product the workers fetch the first stages themselves, as soon as they are written,
// and the announcement arrives while they multiply those.
#pragma once

#include "backends/cuda/decode/block.cuh"
#include "backends/cuda/decode/rows.cuh"

namespace nibble::cuda::decode {

__device__ inline uint32_t read_step(const Launch& launch, const Product& product, uint32_t step) {
  return injected(launch, Fault::kShiftedOperand) && step == 2 && product.own.steps > 3 ? 3 : step;
}

template <int kWidth>
__device__ int express_stages(const Product& product, const Share& share) {
  if (kWidth > kMaxExpressWidth || !product.own.express) return 0;
  return min(share.end_stage - share.first_stage, Shared<kWidth>::kOperandSlots);
}

// `entry` is the stream's entry of the share's first stage, and moves past its last.
template <int kWidth>
__device__ __forceinline__ void stream_operand(const Launch& launch, const Product& product, const Share& share,
                                               Shared<kWidth>& shared, uint32_t& entry, auto&& wait_for_inputs) {
  constexpr int kBytes = Shared<kWidth>::kOperandBytes, kSlots = Shared<kWidth>::kOperandSlots;
  const uint8_t* operand = product.own.operand;
  const uint32_t steps = product.own.steps, skipped = express_stages<kWidth>(product, share);
  const uint32_t end = entry + share.end_stage - share.first_stage;
  uint32_t step = (share.first_stage + skipped) % steps;
  wait_for_inputs();
  fence_async_global();
#pragma unroll 1
  for (entry += skipped; entry != end; ++entry) {
    if (entry >= kSlots) shared.stream.released.wait(entry - kSlots);
    fetch(shared.stream.operand_landed[entry],
          Transfer{shared.operand(entry), operand + read_step(launch, product, step) * kBytes, kBytes});
    if (++step == steps) step = 0;
  }
}

// A warpgroup takes every fourth stage. Returns how many there are, for the caller to signal once all have arrived.
template <int kWidth>
__device__ __forceinline__ int fetch_express_operand(Worker<kWidth>& worker, const Product& product,
                                                     const Share& share) {
  constexpr int kBytes = Shared<kWidth>::kOperandBytes, kPieces = kBytes / (128 * 16);
  constexpr int kStages = ceil_div(Shared<kWidth>::kOperandSlots, 4);
  const int stages = express_stages<kWidth>(product, share), first = worker.warp() / 4;
  if (first >= stages) return stages;
  const uint32_t offset = thread_index() % 128 * 16;
  const bool exists = offset / 128 % kWidth < worker.launch.batch.rows;
  const uint8_t* sources[kStages];
#pragma unroll
  for (int i = 0; i < kStages; ++i) {
    const uint32_t stage = share.first_stage + min(first + 4 * i, stages - 1);
    const uint32_t step = stage % product.own.steps;
    sources[i] = product.own.operand + read_step(worker.launch, product, step) * kBytes + offset;
  }
  worker.shared.inputs_ready.wait(worker.task - 1);  // The buffer has been cleared by then.

  uint4 pieces[kStages * kPieces] = {};
  for (uint32_t largest = kUnwritten; __any_sync(kAllLanes, largest == kUnwritten);) {
    largest = 0;
#pragma unroll
    for (int i = 0; i < kStages * kPieces; ++i) {
      if (exists) pieces[i] = load_relaxed(sources[i / kPieces] + i % kPieces * 128 * 16);
    }
#pragma unroll
    for (const uint4& piece : pieces) largest = largest_word(piece, largest);
  }
#pragma unroll
  for (int i = 0; i < kStages * kPieces; ++i) {
    uint8_t* target = worker.shared.operand(worker.stream.entry() + first + 4 * (i / kPieces));
    *reinterpret_cast<uint4*>(target + offset + i % kPieces * 128 * 16) = pieces[i];
  }
  fence_async_shared();
  return stages;
}

// One warp of each block takes part.
template <int kWidth>
__device__ __forceinline__ void clear(const Product::Buffers& buffers, int rows) {
  const auto fill = [](void* start, uint32_t bytes) {
#pragma unroll 1
    for (uint32_t first = blockIdx.x * 32; first < bytes / 16; first += gridDim.x * 32) {
      __stcg(static_cast<uint4*>(start) + first + lane_index(), {kUnwritten, kUnwritten, kUnwritten, kUnwritten});
    }
  };
  fill(buffers.operand, buffers.steps * Shared<kWidth>::kOperandBytes);
  fill(buffers.sums, buffers.plies * rows * buffers.stride * sizeof(float));
}

}  // namespace nibble::cuda::decode
