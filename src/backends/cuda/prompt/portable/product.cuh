// The portable product's kernel, for any arithmetic. Every warp loads all of the block's tokens from shared memory, so
// it multiplies them by two tiles, or shared memory would be the limit.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/prompt/finish.cuh"
#include "backends/cuda/prompt/portable/product.h"
#include "backends/cuda/ptx/shared_rows.cuh"
#include "backends/cuda/weights/tile.cuh"

namespace nibble::cuda::portable {

using product::kChunkSums;

constexpr int kChunkEights = kChunkTokens / 8;  // An instruction takes eight tokens.
constexpr int kWarpTiles = 2;
constexpr int kThreads = kPanelStrips * kStripTiles / kWarpTiles * 32;

// One of a warp's tiles: for SwiGLU the same rows of gate and of up, and otherwise two neighbours.
struct Side {
  const Product::Segment* segment;
  int tile;   // In its matrix.
  bool real;  // The last panel is filled up with repeats, whose results are dropped.

  __device__ Side(const Product& product, int panel, int side) {
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    const bool gated = product.epilogue == Linear::Epilogue::kSwiGlu;
    const int own =
        gated ? (warp / kStripTiles * kWarpTiles + side) * kStripTiles + warp % kStripTiles : warp * kWarpTiles + side;
    const int wanted = panel * kPanelStrips + own / kStripTiles, strip = min(wanted, product.strips - 1);
    int index = gated ? side : product.segment_count - 1;
    while (!gated && strip < product.segments[index].first_strip) --index;
    segment = product.segments + index;
    tile = (gated ? strip / 2 : strip - segment->first_strip) * kStripTiles + own % kStripTiles;
    real = strip == wanted;
  }

  __device__ const Int8Matrix& matrix() const { return segment->matrix; }
  __device__ int lane_row() const { return tile * kTileRows + quad_index() * 2; }
  __device__ const uint8_t* first_tile() const {
    return matrix().tiles + matrix().stage_offset(tile / kBandTiles, 0) + tile % kBandTiles * matrix().tile_bytes;
  }
  __device__ int stride() const { return matrix().stage_bytes(tile / kBandTiles); }
};

// What a worker is made from.
struct Block {
  const Product& product;
  Item item;
  Side sides[kWarpTiles];
  uint8_t* stages;

  __device__ uint8_t* table_memory(int table) const { return stages + kStages * kStageBytes + table * kTableBytes; }
  __device__ PairTable table(int side) const { return PairTable(table_memory(sides[side].segment->table)); }
};

// The part of a worker that arithmetics with float32 sums share.
struct FloatSums {
  float sums[kWarpTiles][kPairChunks * kChunkEights][4] = {};

  __device__ static float2 steps(int /*side*/) { return {1, 1}; }
  __device__ __forceinline__ void read(int side, int chunk, float (&y)[kChunkSums]) const {
#pragma unroll
    for (int i = 0; i < kChunkSums; ++i) y[i] = sums[side][chunk * kChunkEights + i / 4][i % 4];
  }
};

// The block's tokens on their way through shared memory. A stage holds kBytes of each chunk: a step, or part of one.
template <Arithmetic kArithmetic>
class Tokens {
 public:
  static constexpr int kStepStages = ceil_div(chunk_bytes(kArithmetic), kStageChunkBytes);
  static constexpr int kBytes = chunk_bytes(kArithmetic) / kStepStages;

  __device__ Tokens(const Operand& operand, const Item& item, const void* stages)
      : source_(operand.chunk(0, item.first_chunk) + threadIdx.x * 16),
        target_(shared_address(stages) + threadIdx.x * 16),
        stride_(operand.chunks * chunk_bytes(kArithmetic)),
        left_(operand.steps * kStepStages) {
    item.chunks == kPairChunks ? start<kPairChunks>(0) : start<1>(0);
  }

  // All threads wait for this part of the step, and start on the next. Returns its offset among the stages.
  template <int kChunks>
  __device__ __forceinline__ uint32_t await(int part) {
    const uint32_t offset = kStepStages == kStages ? part * kStageBytes : offset_;
    wait_for_copies();
    sync_threads(1, kThreads);  // Warps whose formats differ meet here from different loops.
    --left_;
    offset_ = offset ^ kStageBytes;
    start<kChunks>((part + 1) % kStepStages);
    return offset;
  }

 private:
  template <int kChunks>
  __device__ __forceinline__ void start(int part) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int first = 0; first < kBytes; first += kThreads * 16) {
        const bool inside = first + kThreads * 16 <= kBytes || first + threadIdx.x * 16 < kBytes;
        copy_async_if(inside && left_ > 0, target_ + offset_ + chunk * kStageChunkBytes + first,
                      source_ + chunk * chunk_bytes(kArithmetic) + part * kBytes + first);
      }
    }
    if (part + 1 == kStepStages) source_ += stride_;
  }

  const uint8_t* source_;
  uint32_t target_;
  uint32_t stride_;
  int left_;             // Stages not yet awaited.
  uint32_t offset_ = 0;  // Of the stage that is loading.
};

// One step of kInstructions along the columns, four to a stage. `decode(side, instruction, weights)` is called in
// order, and `add(side, eight, weights, b0, b1)` multiplies eight tokens.
//
// Each round of products also loads the next round's tokens and decodes some weights for later. Left to order that by
// itself, the assembler starts every load at once and runs out of registers.
template <int kChunks, int kInstructions>
__device__ __forceinline__ void multiply_step(const LaneRows& rows, auto await, auto reload, auto decode, auto add) {
  constexpr int kEights = 2, kRounds = kChunks * kChunkEights / kEights;  // For each pair of instructions.
  uint32_t weights[2][2 * kWarpTiles][4], tokens[2][kEights][4], stage = 0;
  const auto decode_part = [&](int pair, int i) { decode(i % 2, 2 * pair + i / 2, weights[pair % 2][i]); };
  const auto load = [&](int index) {
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      rows.load(tokens[index % 2][i], stage + (index % kRounds * kEights + i) * 1024, index / kRounds % 2);
    }
  };
#pragma unroll
  for (int i = 0; i < 2 * kWarpTiles; ++i) decode_part(0, i);
#pragma unroll
  for (int index = 0; index < kInstructions / 2 * kRounds; ++index) {
    const int pair = index / kRounds, round = index % kRounds;
    if (index % (2 * kRounds) == 0) stage = await(pair / 2), load(index);
    if ((index + 1) % (2 * kRounds) != 0) load(index + 1);
    if (2 * pair + 2 < kInstructions && round % (kRounds / 4) == 0) decode_part(pair + 1, round / (kRounds / 4));
    if (2 * pair + 2 == kInstructions && round == 0) reload();
#pragma unroll
    for (int i = 0; i < 2 * kEights * kWarpTiles; ++i) {
      const int side = i % 2, eight = i / 2 % kEights, second = i / 2 / kEights;
      const uint32_t* b = tokens[index % 2][eight] + 2 * second;
      add(side, round * kEights + eight, weights[pair % 2][2 * second + side], b[0], b[1]);
    }
    __syncwarp();
  }
}

// Takes a worker through the steps. It calls `reload` once it is done with the tiles; the next are in L2 by then.
template <typename Tile, int kChunks, typename Worker>
__device__ __forceinline__ void run_steps(Worker& worker, const Side (&sides)[kWarpTiles], auto& tokens) {
  const uint32_t lane = held_thread_index() % 32;
  const uint8_t* sources[kWarpTiles] = {sides[0].first_tile(), sides[1].first_tile()};
  const int stride = sides[0].stride(), steps = sides[0].matrix().steps;
  Tile tiles[kWarpTiles];
  const auto load = [&](int step) {
#pragma unroll
    for (int side = 0; side < kWarpTiles; ++side) {
      __builtin_assume(__isGlobal(sources[side]));
      tiles[side].load(sources[side], lane);
      sources[side] += step + 1 < steps ? stride : 0;
      prefetch(sources[side] + min(lane * 128, Tile::kBytes - 1));
    }
  };
  load(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    worker.template step<kChunks>(
        tiles, step, [&](int part) { return tokens.template await<kChunks>(part); }, [&] { load(step + 1); });
  }
}

// `worker.read(side, chunk, y)` gives sums as floats, which still lack `worker.steps(side)` and the matrix's scales.
template <typename Worker>
__device__ __forceinline__ void finish(const Block& block, const Worker& worker) {
  const auto& [product, item, sides, stages] = block;
  if (!sides[0].real) return;
  const product::RowFactors factors[kWarpTiles] = {{*sides[0].segment, sides[0].lane_row(), worker.steps(0)},
                                                   {*sides[1].segment, sides[1].lane_row(), worker.steps(1)}};
#pragma unroll
  for (int chunk = 0; chunk < kPairChunks; ++chunk) {
    if (chunk == item.chunks) break;
    const int token = (item.first_chunk + chunk) * kChunkTokens + lane_index() % 4 * 2;
    float y[kWarpTiles][kChunkSums];
#pragma unroll
    for (int side = 0; side < kWarpTiles; ++side) {
      worker.read(side, chunk, y[side]);
      factors[side].apply(y[side]);
      if (product.epilogue == Linear::Epilogue::kSwiGlu) {
        if (side == 0) continue;
#pragma unroll
        for (int i = 0; i < kChunkSums; ++i) y[1][i] *= silu(y[0][i]);
      }
      const int row = sides[side].lane_row();
      product::store(product, y[side], token, sides[side].segment->first_col + row, sides[side].matrix().rows - row);
    }
  }
}

template <typename Worker>
__global__ void __launch_bounds__(kThreads, 1) multiply(const __grid_constant__ Product product, Grid grid) {
  extern __shared__ __align__(1024) uint8_t stages[];
  const Item item = grid.item(blockIdx.x);
  Tokens<Worker::kArithmetic> tokens(product.operand, item, stages);
  const Block block{product, item, {{product, item.panel, 0}, {product, item.panel, 1}}, stages};
  if constexpr (Worker::kArithmetic != Arithmetic::kNvfp4) {
    for (int table = 0; table < product.tables; ++table) {
      const PackedMatrix& matrix = product.segments[product.table_segments[table]].matrix;
      fill_table(block.table_memory(table), matrix, threadIdx.x, kThreads);
    }
    __syncthreads();
  }
  Worker worker(block);
  worker.visit_tile(
      block.sides[0].matrix().format, [&]<typename Tile>() __attribute__((always_inline)) {
        item.chunks == kPairChunks ? run_steps<Tile, kPairChunks>(worker, block.sides, tokens)
                                   : run_steps<Tile, 1>(worker, block.sides, tokens);
      });
  finish(block, worker);
}

template <typename Worker>
void launch(const Product& product, const Card& card, cudaStream_t stream) {
  static_assert(kStages * kStageBytes + Product::kMaxTables * kTableBytes <= kSharedLimit);
  const Grid grid = plan_grid(product, card);
  allow_shared_bytes(reinterpret_cast<const void*>(multiply<Worker>), grid.shared_bytes);
  multiply<Worker><<<grid.blocks(), kThreads, grid.shared_bytes, stream>>>(product, grid);
  check(cudaGetLastError());
}

}  // namespace nibble::cuda::portable
