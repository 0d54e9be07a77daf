#include "backends/cuda/prompt/portable/product.cuh"

namespace nibble::cuda::portable {
namespace {

class Bf16Worker : public FloatSums {
 public:
  static constexpr Arithmetic kArithmetic = Arithmetic::kBf16;

  __device__ explicit Bf16Worker(const Block& block) : rows_(block.stages), tables_{block.table(0), block.table(1)} {}

  __device__ __forceinline__ static void visit_tile(Format format, auto visitor) {
    cuda::visit_tile(format, visitor, TileFormats{});
  }

  // A stage is one slab.
  template <int kChunks, typename Tile>
  __device__ __forceinline__ void step(Tile (&tiles)[kWarpTiles], int /*step*/, auto await, auto reload) {
    multiply_step<kChunks, kTileSlices>(
        rows_, await, reload,
        [&](int side, int slice, auto& weights) { tiles[side].decode(slice, tables_[side], weights); },
        [&](int side, int eight, const auto& weights, uint32_t b0, uint32_t b1) {
          add_bf16(sums[side][eight], weights, b0, b1);
        });
  }

 private:
  LaneRows rows_;
  PairTable tables_[kWarpTiles];
};

}  // namespace

void run_bf16_product(const Product& product, const Card& card, cudaStream_t stream) {
  launch<Bf16Worker>(product, card, stream);
}

}  // namespace nibble::cuda::portable
