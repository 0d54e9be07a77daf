#include "backends/cuda/prompt/product.cuh"
#include "backends/cuda/weights/int8.cuh"

namespace nibble::cuda {
namespace product {
namespace {

class Int8Worker {
 public:
  static constexpr Arithmetic kArithmetic = Arithmetic::kInt8;
  static constexpr int kMaxChunks = max_tile_chunks(kArithmetic);
  using Table = Int8Table;
  static constexpr bool kTakesTurns = true;  // They gain 5% on an H100.

  __device__ static void fill_table(void* table, const Int8Matrix& matrix) {
    Int8Table::fill(table, matrix, threadIdx.x, kWorkers);
  }

  __device__ Int8Worker(const Product& product, const Job& job, const Strip& strip, const Turns& turns)
      : product_(product), turns_(turns), decoder_(strip.segment->matrix, strip.worker_row()) {
    if (threadIdx.x >= job.chunks * kChunkTokens) return;
    asm volatile(
        "prefetch.global.L1 [%0];" ::"l"(product.operand.scales + job.first_chunk * kChunkTokens + threadIdx.x));
  }

  __device__ __forceinline__ void visit_tile(Format format, auto visitor) const {
    product_.expanded ? visitor.template operator()<ExpandedTile>()
                      : cuda::visit_tile(format, visitor, Int8TileFormats{});
  }

  // One chunk's products are scaled and added to its sums while the tensor cores make the next chunk's.
  template <int kChunks, typename Tile>
  __device__ __forceinline__ void step(const Tile& tile, const Table& table, const Stage& stage, auto started) {
    const auto* multipliers = stage.multipliers;
    uint4 bytes[kChunks];
    bytes[0] = multipliers[0];
    if constexpr (kChunks > 1) bytes[1] = multipliers[kChunkTokens / 16];
    Int8Fragments fragments;
    decoder_.decode(tile, table, fragments);
#pragma unroll
    for (auto& fragment : fragments) pin(fragment);

    uint32_t products[2][kChunkSums];
    const auto start = [&](int chunk) {
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kTileSlices / 2; ++i) {
        const int offset = chunk * chunk_bytes(kArithmetic) + i * 32;
        wgmma_int8(products[chunk % 2], fragments[i], stage.tokens + offset / 16, i > 0);
      }
      cute::warpgroup_commit_batch();
      if (chunk < kChunks - 1) return;
      turns_.pass();
      started();
    };
    turns_.take();
    start(0);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk + 1 < kChunks) {
        start(chunk + 1);
        if (chunk + 2 < kChunks) bytes[chunk + 2] = multipliers[(chunk + 2) * kChunkTokens / 16];
        cute::warpgroup_wait<1>();
      } else {
        cute::warpgroup_wait<0>();
      }
      pin(products[chunk % 2]);
      const uint32_t words[4] = {bytes[chunk].x, bytes[chunk].y, bytes[chunk].z, bytes[chunk].w};
#pragma unroll
      for (int i = 0; i < kChunkSums; ++i) {
        sums_[chunk][i] += products[chunk % 2][i] * permute_bytes(words[i / 8], 0, 0x4440 + i / 4 % 2 * 2 + i % 2);
      }
      pin(sums_[chunk]);
    }
  }

  __device__ __forceinline__ void finish(const Job& job, const Strip& strip, Shared& shared) {
    if (job.slot >= 0 && !gather_parts(job, shared)) return;
    if (!strip.real) return;
    const auto* scales = reinterpret_cast<const float4*>(product_.operand.scales + job.first_chunk * kChunkTokens);
    const auto read = [&](int chunk, float(&y)[kChunkSums]) {
#pragma unroll
      for (int i = 0; i < kChunkSums; i += 4) {
        const float4 two = scales[chunk * kChunkTokens / 2 + i + lane_index() % 4];
        const TokenScale tokens[2] = {{two.x, two.y}, {two.z, two.w}};
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          y[i + k] = fmaf(static_cast<int32_t>(sums_[chunk][i + k]), tokens[k % 2].unit, tokens[k % 2].half_sum);
        }
      }
    };
    product::finish<kArithmetic>(product_, job, strip, {decoder_.step(0), decoder_.step(1)}, shared, read);
  }

 private:
  // Publishes this part's sums. If it is the item's last to do so, adds the others' and returns true.
  // Neighbours swap places in memory. That puts each sum in the other bank of registers than the product added to it.
  __device__ __forceinline__ bool gather_parts(const Job& job, Shared& shared) {
    constexpr int kVectors = kChunkSums / 4;
    const Schedule& schedule = product_.schedule;
    const auto place = [&](int slot, int chunk) {
      const int index = (slot * kClusterBlocks + block_rank()) * schedule.tile_chunks + chunk;
      return reinterpret_cast<uint4*>(product_.partials) + index * kVectors * kWorkers + threadIdx.x;
    };
#pragma unroll
    for (int chunk = 0; chunk < kMaxChunks; ++chunk) {
      if (chunk == job.chunks) break;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const uint32_t* sums = sums_[chunk] + 4 * i;
        place(job.slot, chunk)[i * kWorkers] = {sums[1], sums[0], sums[3], sums[2]};
      }
    }
    const int first_slot = job.slot - job.slot % schedule.parts;
    sync_threads(kAllWorkers, kWorkers);
    if (threadIdx.x == 0) {
      const uint32_t others = schedule.parts - 1;
      shared.last_part =
          count_arrival(product_.arrivals + first_slot * kClusterBlocks + block_rank(), others) == others;
    }
    sync_threads(kAllWorkers, kWorkers);
    if (!shared.last_part) return false;

    for (int slot = first_slot; slot < first_slot + schedule.parts; ++slot) {
      if (slot == job.slot) continue;
#pragma unroll
      for (int first = 0; first < kMaxChunks; first += 2) {  // Two chunks at a time, for more loads in flight.
        if (first >= job.chunks) break;
#pragma unroll
        for (int i = 0; i < 2 * kVectors; ++i) {
          const int chunk = first + i / kVectors;
          const uint4 other = __ldcg(place(slot, min(chunk, job.chunks - 1)) + i % kVectors * kWorkers);
          uint32_t* sums = sums_[chunk] + i % kVectors * 4;
          sums[1] += other.x, sums[0] += other.y, sums[3] += other.z, sums[2] += other.w;
        }
      }
    }
    return true;
  }

  // Returns the count before, and wraps to zero after `last`. Orders the block's earlier stores and later loads.
  __device__ static uint32_t count_arrival(uint32_t* count, uint32_t last) {
    uint32_t before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(count), "r"(last) : "memory");
    return before;
  }

  const Product& product_;
  Turns turns_;
  Int8Decoder decoder_;
  uint32_t sums_[kMaxChunks][kChunkSums] = {};
};

}  // namespace
}  // namespace product

void run_int8_product(const Product& product, cudaStream_t stream) {
  product::launch<product::Int8Worker>(product, stream);
}

}  // namespace nibble::cuda
