#include "backends/cuda/prompt/product.cuh"

namespace nibble::cuda {
namespace product {
namespace {

class Bf16Worker {
 public:
  static constexpr Arithmetic kArithmetic = Arithmetic::kBf16;
  using Fragments = uint32_t[kTileSlices][4];

  __device__ Bf16Worker(const Product& product, const Job& /*job*/, const Strip& /*strip*/) : product_(product) {}

  __device__ __forceinline__ static void decode(auto& tile, const PairTable& table, Fragments& fragments) {
#pragma unroll
    for (int slice = 0; slice < kTileSlices; ++slice) tile.decode(slice, table, fragments[slice]);
  }

  template <int kChunks>
  __device__ __forceinline__ void multiply(Fragments& fragments, const Stage& stage, auto started) {
#pragma unroll
    for (auto& fragment : fragments) pin(fragment);
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < kTileSlices; ++slice) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int offset = chunk * chunk_bytes(kArithmetic) + slice / 4 * kChunkTokens * 128 + slice % 4 * 32;
        wgmma_bf16<kChunkTokens>(sums_[chunk], fragments[slice], stage.tokens + offset / 16);
      }
    }
    cute::warpgroup_commit_batch();
    started();
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) pin(sums_[chunk]);
  }

  __device__ __forceinline__ void finish(const Job& job, const Strip& strip, Shared& shared) {
    const Finisher<kArithmetic> finisher(product_, strip, {1, 1}, shared.gates);
#pragma unroll
    for (int chunk = 0; chunk < max_tile_chunks(kArithmetic); ++chunk) {
      if (chunk == job.chunks) break;
      finisher.finish(sums_[chunk], (job.first_chunk + chunk) * kChunkTokens, chunk + 1 == job.chunks);
    }
  }

 private:
  const Product& product_;
  float sums_[max_tile_chunks(kArithmetic)][kChunkSums] = {};
};

}  // namespace
}  // namespace product

void run_bf16_product(const Product& product, cudaStream_t stream) {
  product::launch<product::Bf16Worker>(product, stream);
}

}  // namespace nibble::cuda
