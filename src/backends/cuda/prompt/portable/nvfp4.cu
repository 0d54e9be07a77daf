// W4A4 on the block-scaled instruction. Weights stay codes, and only move between lanes.
#include "backends/cuda/prompt/portable/product.cuh"
#include "backends/cuda/ptx/block_scaled.cuh"

namespace nibble::cuda::portable {
namespace {

using Nvfp4Tile = TileOf<Nvfp4>;
constexpr int kInstructions = kTileCols / 64;

// In a tile each lane of a quad has a quarter of every slice, and the instruction wants half of every other slice. So
// lanes two apart trade, which leaves a slice's columns in the order of Nvfp4Chunk::col.
struct Weights {
  uint32_t codes[kInstructions][4];
  uint32_t scales[kInstructions];

  __device__ __forceinline__ Weights(const Nvfp4Tile& tile, uint32_t lane) {
    const bool high = lane & 2;
#pragma unroll
    for (int i = 0; i < kTileSlices / 2; ++i) {
      const uint32_t even = tile.codes[2 * i], odd = tile.codes[2 * i + 1];
      const uint32_t kept = high ? odd : even, received = __shfl_xor_sync(kAllLanes, high ? even : odd, 2);
      codes[i / 2][i % 2 * 2] = __byte_perm(kept, received, high ? 0x2064 : 0x6420);
      codes[i / 2][i % 2 * 2 + 1] = __byte_perm(kept, received, high ? 0x3175 : 0x7531);
    }
    const uint4& bytes = tile.scales.bytes;
    const uint32_t own_row = lane & 1 ? 0x7632 : 0x5410;
    scales[0] = __byte_perm(bytes.x, bytes.y, own_row) & 0x7f7f7f7f;
    scales[1] = __byte_perm(bytes.z, bytes.w, own_row) & 0x7f7f7f7f;
  }
};

class Nvfp4Worker : public FloatSums {
 public:
  static constexpr Arithmetic kArithmetic = Arithmetic::kNvfp4;

  __device__ explicit Nvfp4Worker(const Block& block) : stages_(block.stages), lane_(held_thread_index() % 32) {}

  __device__ __forceinline__ static void visit_tile(Format /*format*/, auto visitor) {
    visitor.template operator()<Nvfp4Tile>();
  }

  template <int kChunks>
  __device__ __forceinline__ void step(Nvfp4Tile (&tiles)[kWarpTiles], int /*step*/, auto await, auto reload) {
    const Weights weights[kWarpTiles] = {{tiles[0], lane_}, {tiles[1], lane_}};
    reload();
    const uint8_t* stage = stages_ + await(0);
#pragma unroll
    for (int eight = 0; eight < kChunks * kChunkEights; ++eight) {
      const auto& chunk = *reinterpret_cast<const Nvfp4Chunk*>(stage + eight / kChunkEights * kStageChunkBytes);
      const uint4 codes = *reinterpret_cast<const uint4*>(chunk.codes[eight % kChunkEights * 8] + lane_ * 4);
      const uint2 scales = *reinterpret_cast<const uint2*>(chunk.scales[eight % kChunkEights * 8 + lane_ / 4]);
#pragma unroll
      for (int i = 0; i < kInstructions * kWarpTiles; ++i) {
        const int side = i % kWarpTiles, second = i / kWarpTiles;
        add_nvfp4(sums[side][eight], weights[side].codes[second], weights[side].scales[second],
                  second ? uint2{codes.z, codes.w} : uint2{codes.x, codes.y}, second ? scales.y : scales.x);
      }
    }
  }

 private:
  const uint8_t* stages_;
  uint32_t lane_;
};

}  // namespace

void run_nvfp4_product(const Product& product, const Card& card, cudaStream_t stream) {
  launch<Nvfp4Worker>(product, card, stream);
}

}  // namespace nibble::cuda::portable
