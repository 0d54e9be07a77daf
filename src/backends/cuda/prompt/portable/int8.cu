#include "backends/cuda/prompt/int8_sums.cuh"
#include "backends/cuda/prompt/portable/product.cuh"

namespace nibble::cuda::portable {
namespace {

class Int8Worker {
 public:
  static constexpr Arithmetic kArithmetic = Arithmetic::kInt8;

  __device__ explicit Int8Worker(const Block& block)
      : block_(block),
        rows_(block.stages),
        tables_{block.table(0), block.table(1)},
        inverses_{row_inverses(block.sides[0].matrix(), block.sides[0].lane_row()),
                  row_inverses(block.sides[1].matrix(), block.sides[1].lane_row())} {}

  __device__ __forceinline__ void visit_tile(Format format, auto visitor) const {
    if (block_.product.expanded) return visitor.template operator()<ExpandedTile>();
    cuda::visit_tile(format, visitor, TileFormats{});
  }

  template <int kChunks, typename Tile>
  __device__ __forceinline__ void step(Tile (&tiles)[kWarpTiles], int step, auto await, auto reload) {
    Int8Fragments fragments[kWarpTiles];
#pragma unroll
    for (int side = 0; side < kWarpTiles; ++side) {
      Int8Decoder(inverses_[side]).decode(tiles[side], tables_[side], fragments[side]);
    }
    reload();
    const Operand& operand = block_.product.operand;
    const bool last = step + 1 == operand.steps;
    const uint32_t* multipliers =
        operand.chunk_multipliers(step / kGroupSteps, last ? kToUnits : kToNextGroup, block_.item.first_chunk);
    // One load for all of the warp's tokens, early enough to hide; shuffles hand it round.
    const uint4 own = __ldg(reinterpret_cast<const uint4*>(multipliers) + lane_index() % (kChunks * kChunkTokens / 4));
    multiply_step<kChunks, kTileSlices / 2>(
        rows_, await, [] {},
        [&](int side, int instruction, auto& weights) {
          memcpy(weights, fragments[side][instruction], sizeof weights);
        },
        [&](int side, int eight, const auto& weights, uint32_t b0, uint32_t b1) {
          add_int8(reinterpret_cast<uint32_t(&)[4]>(sums_[side][eight * 4]), weights, b0, b1);
        });
    if (!last && (step + 1) % kGroupSteps != 0) return;
    const int quad_lane = lane_index() % 4;
#pragma unroll
    for (int batch = 0; batch < kChunks * product::kChunkBatches; ++batch) {
      const auto take = [&](uint32_t word) { return __shfl_sync(kAllLanes, word, batch * 4 + quad_lane); };
      const uint4 four = {take(own.x), take(own.y), take(own.z), take(own.w)};
#pragma unroll
      for (auto& sums : sums_) product::rescale_batch(sums + batch * product::kBatchSums, four);
    }
  }

  __device__ float2 steps(int side) const { return product::row_steps(block_.sides[side].matrix(), inverses_[side]); }
  __device__ __forceinline__ void read(int side, int chunk, float (&y)[kChunkSums]) const {
    const auto& sums = reinterpret_cast<const uint32_t(&)[kChunkSums]>(sums_[side][chunk * kChunkSums]);
    product::to_floats(block_.product.operand, sums, (block_.item.first_chunk + chunk) * kChunkTokens, y);
  }

 private:
  const Block& block_;
  LaneRows rows_;
  PairTable tables_[kWarpTiles];
  Pair inverses_[kWarpTiles];
  uint32_t sums_[kWarpTiles][kPairChunks * kChunkSums] = {};
};

}  // namespace

void run_int8_product(const Product& product, const Card& card, cudaStream_t stream) {
  launch<Int8Worker>(product, card, stream);
}

}  // namespace nibble::cuda::portable
