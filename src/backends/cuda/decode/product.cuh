// Weights times an operand, on the tensor cores at every width. The weights are the A side, decoded into registers,
// and the rows of the batch are the N side, so a row meets the same arithmetic whatever its neighbours.
#pragma once

#include "backends/cuda/decode/operand.cuh"
#include "backends/cuda/ptx/shared_rows.cuh"
#include "backends/cuda/weights/tile.cuh"

namespace nibble::cuda::decode {

// The stages of one band that fall to one block.
struct Run {
  const Product::Segment& segment;
  int band;
  int first_step;
  int steps;
  bool starts_share;
  bool starts_segment;  // As far as this block is concerned.
  int ply;

  __device__ const uint8_t* first_stage() const {
    return segment.matrix.tiles + segment.matrix.stage_offset(band, first_step);
  }
};

__device__ __forceinline__ void for_each_run(const Product& product, const Share& share, auto&& visit) {
  const Product::Segment* segment = product.segments;
  for (int stage = share.first_stage; stage < share.end_stage;) {
    while (stage >= segment->first_stage + segment->matrix.bands() * segment->matrix.steps) ++segment;
    const uint32_t within = stage - segment->first_stage, band_steps = segment->matrix.steps;
    const int first_step = within % band_steps, steps = min(band_steps - first_step, share.end_stage - stage);
    const bool first = stage == share.first_stage;
    visit(Run{*segment, static_cast<int>(within / band_steps), first_step, steps, first, first || within == 0,
              first ? share.first_ply : 0});
    stage += steps;
  }
}

template <int kWidth>
__device__ int streamed_bytes(const Run& run) {
  const PackedMatrix& matrix = run.segment.matrix;
  return Shared<kWidth>::Stream::carries(matrix.tile_bytes) ? matrix.stage_bytes(run.band) : 0;
}

template <int kWidth>
__device__ __forceinline__ void stream_weights(const Product& product, const Share& share, auto& stream) {
  for_each_run(product, share, [&](const Run& run) {
    const uint8_t* stage = run.first_stage();
    const int bytes = streamed_bytes<kWidth>(run);
    for (int step = 0; step < run.steps; ++step, stage += bytes) stream.push(stage, bytes, Reuse::kNone, true);
  });
}

// A warpgroup has one stage in hand at a time; the other three fill the gaps. Instruction issue is the limit.
template <typename Tile, int kWidth>
__device__ __forceinline__ void multiply_run(Worker<kWidth>& worker, const Run& run, int stage_bytes,
                                             float (&sums)[kWidth / 2]) {
  constexpr bool kStreamed = Shared<kWidth>::Stream::carries(Tile::kBytes);
  Shared<kWidth>& shared = worker.shared;
  const PairTable table(shared.table);
  const uint32_t thread = held_thread_index(), tile_offset = thread / 32 * Tile::kBytes;
  const SharedRows<kWidth> operands(shared.operands);
  const uint8_t* stage = kStreamed ? nullptr : run.first_stage();
#pragma unroll 1
  for (const uint32_t end = worker.stream.entry() + run.steps; worker.stream.entry() != end;) {
    Tile tile;
    if constexpr (kStreamed) {
      tile.load(worker.stream.acquire(stage_bytes) + tile_offset, thread % 32);
    } else {
      __builtin_assume(__isGlobal(stage));
      tile.load(stage + tile_offset, thread % 32);
      stage += run.segment.matrix.stage_bytes(run.band);
      worker.stream.acquire(0);
    }
    const uint32_t operand = worker.stream.entry() % Shared<kWidth>::kOperandSlots * Shared<kWidth>::kOperandBytes;
    uint32_t fragments[kTileSlices / kSlabSlices][kSlabSlices][4];
#pragma unroll
    for (int slab = 0; slab < kTileSlices / kSlabSlices; ++slab) {  // The first multiplies while the second decodes.
#pragma unroll
      for (int slice = 0; slice < kSlabSlices; ++slice) {
        tile.decode(slab * kSlabSlices + slice, table, fragments[slab][slice]);
        pin(fragments[slab][slice]);
      }
      if (slab == 0) worker.stream.wait_for_operand();
      begin_group();
      operands.multiply(sums, fragments[slab], operand, slab);
      end_group();
    }
    await_groups();
    pin(sums);
    worker.stream.release();
  }
}

// For the warps that have no tile in a matrix's last band.
template <int kWidth>
__device__ __forceinline__ void skip_run(Worker<kWidth>& worker, int stage_bytes, int steps) {
  for (int step = 0; step < steps; ++step) {
    worker.stream.acquire(stage_bytes);
    worker.stream.wait_for_operand();
    worker.stream.release();
  }
}

// The block that ends a band also zeroes the plies that the band did not need.
template <int kWidth>
__device__ __forceinline__ void store_run(const Product& product, const Run& run, int rows,
                                          const float (&sums)[kWidth / 2]) {
  const PackedMatrix& matrix = run.segment.matrix;
  const int weight_row = run.band * kBandRows + thread_index() / 32 * kTileRows + quad_index() * 2;
  if (weight_row >= matrix.rows) return;
  float2 scale = {matrix.scale, matrix.scale};
  if (matrix.row_scales) scale = {scale.x * matrix.row_scales[weight_row], scale.y * matrix.row_scales[weight_row + 1]};
  const bool two = weight_row + 1 < matrix.rows, vector = two && run.segment.first_col % 2 == 0;
  const int stride = product.own.stride, first_row = lane_index() % 4 * 2;
  const int end_ply = run.first_step + run.steps == matrix.steps ? product.own.plies : run.ply + 1;
  for (int ply = run.ply; ply < end_ply; ++ply) {
    float* first = product.own.sums + (ply * rows + first_row) * stride + run.segment.first_col + weight_row;
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      const int row = i / 2 * 8 + i % 2, sum = i / 2 * 4 + i % 2;
      if (first_row + row >= rows) continue;
      const float2 pair = ply == run.ply ? float2{sums[sum] * scale.x, sums[sum + 2] * scale.y} : float2{};
      float* target = first + row * stride;
      if (vector) {
        store_relaxed(target, uint2{__float_as_uint(pair.x), __float_as_uint(pair.y)});
      } else {
        __stcg(target, pair.x);
        if (two) __stcg(target + 1, pair.y);
      }
    }
  }
}

// Workers wait for their operand, not for the task before.
template <int kWidth>
__device__ __forceinline__ void run_product(Worker<kWidth>& worker, const Product& product, const Share& share) {
  for_each_run(product, share, [&](const Run& run) {
    const PackedMatrix& matrix = run.segment.matrix;
    const bool has_tile = worker.warp() < matrix.band_tiles(run.band);
    const int stage_bytes = streamed_bytes<kWidth>(run);
    if (run.starts_segment) {
      worker.sync();
      fill_table(worker.shared.table, matrix, thread_index(), kWorkers);
      const int express_stages = run.starts_share ? fetch_express_operand(worker, product, share) : 0;
      worker.sync();
      if (thread_index() < express_stages)
        worker.shared.stream.operand_landed[worker.stream.entry() + thread_index()].arrive();
    }
    float sums[kWidth / 2] = {};
    if (has_tile)
      visit_tile(
          matrix.format, [&]<typename Tile>() { multiply_run<Tile>(worker, run, stage_bytes, sums); }, TileFormats{});
    if (!has_tile) return skip_run(worker, stage_bytes, run.steps);
    if (injected(worker.launch, Fault::kWidthDependentSum) && kWidth > 8) {
      for (float& sum : sums) sum *= 1 + 0x1p-22F;
    }
    store_run<kWidth>(product, run, worker.launch.batch.rows, sums);
  });
}

}  // namespace nibble::cuda::decode
