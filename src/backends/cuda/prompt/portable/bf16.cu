#include "backends/cuda/prompt/portable/product.cuh"

namespace nibble::cuda::portable {
namespace {

class Bf16Worker {
 public:
  static constexpr Arithmetic kArithmetic = Arithmetic::kBf16;

  __device__ Bf16Worker(const Product& /*product*/, const Item& /*item*/, const Side (&sides)[kWarpTiles],
                        const uint8_t* stages, const uint8_t* tables)
      : rows_(stages),
        tables_{PairTable(tables + sides[0].segment->table * kTableBytes),
                PairTable(tables + sides[1].segment->table * kTableBytes)} {}

  __device__ __forceinline__ static void visit_tile(Format format, auto visitor) {
    cuda::visit_tile(format, visitor, TileFormats{});
  }

  // A stage is one slab.
  template <int kChunks, typename Tile>
  __device__ __forceinline__ void step(Tile (&tiles)[kWarpTiles], int /*step*/, auto await) {
    multiply_step<kChunks, kTileSlices>(
        rows_, await, [&](int side, int slice, auto& weights) { tiles[side].decode(slice, tables_[side], weights); },
        [&](int side, int eight, const auto& weights, uint32_t b0, uint32_t b1) {
          add_bf16(sums_[side][eight], weights, b0, b1);
        });
  }

  __device__ static float2 steps(int /*side*/) { return {1, 1}; }
  __device__ __forceinline__ void read(int side, int chunk, float (&y)[kChunkSums]) const {
#pragma unroll
    for (int i = 0; i < kChunkSums; ++i) y[i] = sums_[side][(chunk * kChunkSums + i) / 4][i % 4];
  }

 private:
  LaneRows rows_;
  PairTable tables_[kWarpTiles];
  float sums_[kWarpTiles][kPairChunks * kChunkTokens / 8][4] = {};
};

}  // namespace

void run_bf16_product(const Product& product, const Card& card, cudaStream_t stream) {
  launch<Bf16Worker>(product, card, stream);
}

}  // namespace nibble::cuda::portable
