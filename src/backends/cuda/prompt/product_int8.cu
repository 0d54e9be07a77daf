#include "backends/cuda/prompt/int8_sums.cuh"
#include "backends/cuda/prompt/product.cuh"

namespace nibble::cuda {
namespace product {
namespace {

__device__ __forceinline__ Finisher<Arithmetic::kInt8> finisher_for(const Product& product, const Strip& strip,
                                                                    Pair inverses, Gates& gates) {
  return {product, strip, row_steps(strip.segment->matrix, inverses), gates};
}

// The thread's first four sums of a part. Each next four are kWorkers further on.
__device__ uint4* partial_sums(const Product& product, int slot) {
  const int vectors = product.schedule.tile_chunks * kChunkSums / 4;
  return reinterpret_cast<uint4*>(product.partials) + (slot * kClusterBlocks + block_rank()) * vectors * kWorkers +
         threadIdx.x;
}

class Int8Worker {
 public:
  static constexpr Arithmetic kArithmetic = Arithmetic::kInt8;
  static constexpr int kMaxChunks = max_tile_chunks(kArithmetic);
  using Fragments = Int8Fragments;
  using Expanded = ExpandedTile;

  __device__ Int8Worker(const Product& product, const Job& job, const Strip& strip)
      : product_(product), inverses_(row_inverses(strip.segment->matrix, strip.worker_row())) {
    if (threadIdx.x < job.chunks * kChunkTokens) {
      prefetch_nearby(product.operand.scales + job.first_chunk * kChunkTokens + threadIdx.x);
    }
  }

  __device__ __forceinline__ void decode(const auto& tile, const PairTable& table, Fragments& fragments) const {
    Int8Decoder(inverses_).decode(tile, table, fragments);
  }

  template <int kChunks>
  __device__ __forceinline__ void multiply(Fragments& fragments, const Stage& stage, auto started) {
#pragma unroll
    for (auto& fragment : fragments) pin(fragment);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kTileSlices / 2; ++i) {
      wgmma_int8<kChunks * kChunkTokens>(sums_[0], fragments[i], stage.tokens + i * 32 / 16);
    }
    cute::warpgroup_commit_batch();
    started();
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) pin(sums_[chunk]);
    if (!stage.ends_group) return;

#pragma unroll
    for (int batch = 0; batch < kChunks * kChunkBatches; ++batch) {
      rescale_batch(sums_[batch / kChunkBatches] + batch % kChunkBatches * kBatchSums, stage.multipliers[batch * 4]);
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) pin(sums_[chunk]);
  }

  __device__ __forceinline__ void finish(const Job& job, const Strip& strip, Shared& shared) const {
    if (job.slot >= 0) return leave_part(job);
    const auto finisher = finisher_for(product_, strip, inverses_, shared.gates);
#pragma unroll
    for (int chunk = 0; chunk < kMaxChunks; ++chunk) {
      if (chunk == job.chunks) break;
      const int token = (job.first_chunk + chunk) * kChunkTokens;
      float y[kChunkSums];
      to_floats(product_.operand, sums_[chunk], token, y);
      finisher.finish(y, token, chunk + 1 == job.chunks);
    }
  }

 private:
  __device__ __forceinline__ void leave_part(const Job& job) const {
    uint4* vectors = partial_sums(product_, job.slot);
#pragma unroll
    for (int chunk = 0; chunk < kMaxChunks; ++chunk) {
      if (chunk == job.chunks) break;
#pragma unroll
      for (int i = 0; i < kChunkSums; i += 4) {
        const uint32_t* sums = sums_[chunk] + i;
        vectors[(chunk * kChunkSums + i) / 4 * kWorkers] = {sums[0], sums[1], sums[2], sums[3]};
      }
    }
  }

  const Product& product_;
  Pair inverses_;
  uint32_t sums_[kMaxChunks][kChunkSums] = {};
};

// Adds up the parts of an item and finishes it. A block stands in for one of the product's, for one batch of tokens.
__global__ void __launch_bounds__(kWorkers, 3) join_parts(const __grid_constant__ Product product) {
  constexpr int kVectors = kBatchSums / 4, kPartsAtOnce = 5;
  __shared__ Gates gates;
  const Schedule& schedule = product.schedule;
  const Job job(product, schedule.whole_items + blockIdx.x / kClusterBlocks * schedule.parts);
  const Strip strip = job.strip(product, threadIdx.x / kGroupThreads);
  const int batch = blockIdx.y, token = job.first_chunk * kChunkTokens + batch * kBatchTokens;
  if (!strip.real || batch >= job.chunks * kChunkBatches) return;
  const auto finisher = finisher_for(product, strip, row_inverses(strip.segment->matrix, strip.worker_row()), gates);
  const uint4* next = partial_sums(product, job.slot) + batch * kVectors * kWorkers;
  const int stride = partial_sums(product, 1) - partial_sums(product, 0);
  follow_previous_kernel();

  prefetch_nearby(product.operand.scales + token);
  uint32_t sums[kBatchSums] = {};
#pragma unroll 1
  for (int left = schedule.parts; left > 0; left -= kPartsAtOnce) {
    uint4 parts[kPartsAtOnce * kVectors] = {};
#pragma unroll
    for (int part = 0; part < kPartsAtOnce; ++part, next += stride) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if (part < left) parts[part * kVectors + i] = next[i * kWorkers];
      }
    }
#pragma unroll
    for (int i = 0; i < kPartsAtOnce * kVectors; ++i) {
      uint32_t* four = sums + i % kVectors * 4;
      four[0] += parts[i].x, four[1] += parts[i].y, four[2] += parts[i].z, four[3] += parts[i].w;
    }
  }
  float y[kBatchSums];
  to_floats(product.operand, sums, token, y);
  finisher.finish(y, token, true);
}

}  // namespace
}  // namespace product

void run_int8_product(const Product& product, cudaStream_t stream) {
  product::launch<product::Int8Worker>(product, stream);
  const Schedule& schedule = product.schedule;
  if (schedule.parts == 1) return;
  const int items = (schedule.jobs - schedule.whole_items) / schedule.parts;
  const dim3 blocks(items * kClusterBlocks, schedule.tile_chunks * product::kChunkBatches);
  launch_overlapped(product::join_parts, {blocks, product::kWorkers, 0, stream}, product);
}

}  // namespace nibble::cuda
