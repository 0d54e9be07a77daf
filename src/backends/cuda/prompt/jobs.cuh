// What the roles of the product's kernel share: their memory, and how they walk through the schedule.
#pragma once

#include "backends/cuda/prompt/product.h"
#include "backends/cuda/ptx/cluster.cuh"
#include "backends/cuda/weights/codes.cuh"

namespace nibble::cuda::product {

constexpr int kGroupThreads = 128;
constexpr int kWorkers = kBlockStrips * kGroupThreads;  // They multiply; one further warpgroup loads.

// A worker holds two neighbouring rows' sums for two neighbouring tokens out of every eight: sum 4j + 2r + t of a chunk
// is row r and token 8j + t, counting from the worker's first.
constexpr int kChunkSums = kChunkTokens / 2;

enum HardwareBarrier { kAllWorkers = 1, kGatesFull, kGatesFree };

using Gates = float4[kChunkSums / 4][kGroupThreads];

struct Shared {
  Barrier full[kMaxStages];
  Barrier empty[kMaxStages];
  alignas(kBarrierBytes) Gates gates;  // Absent unless the epilogue is SwiGLU.
};
static_assert(sizeof(Shared) == kBarrierBytes + kGateBytes && PairTable::kBytes == kTableBytes);

__device__ inline int block_rank() { return blockIdx.x % kClusterBlocks; }

// A place in the ring of stages.
struct Cursor {
  int stage = 0;
  int offset = 0;  // In bytes.
  uint32_t lap = 0;

  __device__ Cursor next(const Schedule& schedule) const {
    const bool wraps = stage + 1 == schedule.stages;
    return {wraps ? 0 : stage + 1, wraps ? 0 : offset + schedule.stage_bytes, lap + wraps};
  }
};

struct Strip {
  const Product::Segment* segment;
  int index;  // In its matrix.
  bool real;  // The last panel is filled up with repeats, whose results are dropped.

  __device__ int worker_row() const {
    return index * kStripRows + threadIdx.x % kGroupThreads / 32 * kTileRows + quad_index() * 2;
  }
};

// An item, or a part of one.
struct Job {
  int panel;
  int first_chunk;
  int chunks;
  int first_step = 0;
  int end_step;
  int slot;  // Among all parts; negative for a whole item.

  __device__ Job(const Product& product, int index)
      : end_step(product.operand.steps), slot(index - product.schedule.whole_items) {
    const Schedule& schedule = product.schedule;
    if (slot >= 0) {
      index = schedule.whole_items + slot / schedule.parts;
      const auto start = [&](int part) { return part * product.operand.groups() / schedule.parts * kGroupSteps; };
      first_step = start(slot % schedule.parts);
      end_step = min(end_step, start(slot % schedule.parts + 1));
    }
    const int tile = index % schedule.token_tiles;
    panel = index / schedule.token_tiles;
    first_chunk = tile * product.operand.chunks / schedule.token_tiles;
    chunks = (tile + 1) * product.operand.chunks / schedule.token_tiles - first_chunk;
  }

  __device__ bool ends_group(uint32_t step) const { return (step + 1) % kGroupSteps == 0 || step + 1 == end_step; }

  __device__ Strip strip(const Product& product, int group) const {
    const int wanted = panel * kPanelStrips + block_rank() * kBlockStrips + group;
    const int index = min(wanted, product.strips - 1);
    if (product.epilogue == Linear::Epilogue::kSwiGlu) return {product.segments + group, index / 2, index == wanted};
    int segment = product.segment_count - 1;
    while (index < product.segments[segment].first_strip) --segment;
    return {product.segments + segment, index - product.segments[segment].first_strip, index == wanted};
  }
};

}  // namespace nibble::cuda::product
