// The product's kernel, for either arithmetic.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/prompt/finish.cuh"
#include "backends/cuda/ptx/wgmma.cuh"
#include "backends/cuda/weights/tile.cuh"

namespace nibble::cuda::product {

// Each warp of the loading warpgroup copies one piece of every stage, which spreads that work over the schedulers.
enum Piece { kTokens = kBlockStrips, kMultipliers };  // The first are the weights of the strips.
__host__ __device__ constexpr int piece_count(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kInt8 ? kMultipliers + 1 : kTokens + 1;
}

struct Copy {
  const uint8_t* source;  // At the job's first step.
  int stride;
  int offset;  // In the stage.
  int bytes;
};

__device__ inline Copy copy_of(const Product& product, const Job& job, int piece) {
  const Schedule& schedule = product.schedule;
  const Operand& operand = product.operand;
  if (piece == kTokens) {  // Each block fetches a share for the whole cluster.
    const int bytes = chunk_bytes(operand.arithmetic), share = job.chunks * bytes / kClusterBlocks;
    const int own = block_rank() * share;
    return {operand.chunk(job.first_step, job.first_chunk) + own, operand.chunks * bytes, own, share};
  }
  const Strip strip = job.strip(product, piece);
  const PackedMatrix& matrix = strip.segment->matrix;
  const int tile = strip.index * kStripTiles, band = tile / kBandTiles;
  return {matrix.tiles + matrix.stage_offset(band, job.first_step) + tile % kBandTiles * matrix.tile_bytes,
          matrix.stage_bytes(band), schedule.weights_offset + piece * schedule.strip_bytes,
          kStripTiles * matrix.tile_bytes};
}

// Brings the outputs that a strip will add to into L2, so that the additions do not wait for memory.
__device__ inline void prefetch_outputs(const Product& product, const Job& job, int group) {
  const Strip strip = job.strip(product, group);
  const int first_row = strip.index * kStripRows + lane_index() % 2 * (kStripRows / 2);
  const int col = strip.segment->first_col + min(first_row, strip.segment->matrix.rows - 1);
  const int end = min(product.rows, (job.first_chunk + job.chunks) * kChunkTokens);
#pragma unroll 1
  for (int token = job.first_chunk * kChunkTokens + lane_index() / 2; token < end; token += 16) {
    prefetch(product.out.at(token, col));
  }
}

__device__ inline void load_multipliers(const Product& product, uint8_t* ring, Shared& shared) {
  const Schedule& schedule = product.schedule;
  Cursor cursor;
  for (int index = blockIdx.x / kClusterBlocks; index < schedule.jobs; index += schedule.clusters) {
    const Job job(product, index);
    follow_previous_kernel();
    const int bytes = job.chunks * kChunkTokens * sizeof(uint32_t);
#pragma unroll 1
    for (int step = job.first_step; step < job.end_step; ++step, cursor = cursor.next(schedule)) {
      const Plane plane = step + 1 == job.end_step ? kToUnits : kToNextGroup;
      const uint32_t* source = product.operand.chunk_multipliers(step / kGroupSteps, plane, job.first_chunk);
      shared.empty[cursor.stage].wait(cursor.lap + 1);
      if (!elected()) continue;
      Barrier& full = shared.full[cursor.stage];
      full.arrive_expecting(job.ends_group(step) ? bytes : 0);
      if (job.ends_group(step)) bulk_copy(ring + cursor.offset + schedule.multipliers_offset, source, bytes, full);
    }
  }
}

__device__ inline void load(const Product& product, int piece, uint8_t* ring, Shared& shared) {
  constexpr int kPrefetchSteps = 8;  // Ahead of a job's last.
  const Schedule& schedule = product.schedule;
  const Reuse reuse = schedule.token_tiles == 1 ? Reuse::kNone : Reuse::kLikely;  // Of the weights.
  Cursor cursor;
  for (int index = blockIdx.x / kClusterBlocks; index < schedule.jobs; index += schedule.clusters) {
    const Job job(product, index);
    Copy copy = copy_of(product, job, piece);
    if (piece < kTokens && product.operand.arithmetic == Arithmetic::kInt8) {
      const Strip strip = job.strip(product, piece);
      prefetch(strip.segment->matrix.inverses + strip.index * kStripRows);
    }
    if (piece == kTokens || product.expanded) follow_previous_kernel();
    const bool prefetches = product.epilogue == Linear::Epilogue::kAdd && piece < kTokens;
#pragma unroll 1
    for (int left = job.end_step - job.first_step; left > 0; --left, cursor = cursor.next(schedule)) {
      shared.empty[cursor.stage].wait(cursor.lap + 1);
      if (elected()) {
        Barrier& full = shared.full[cursor.stage];
        if (piece == kTokens) {
          full.arrive_expecting(copy.bytes * kClusterBlocks);
          bulk_multicast(ring + cursor.offset + copy.offset, copy.source, copy.bytes, full, kClusterBlocks);
        } else {
          full.arrive_expecting(copy.bytes);
          bulk_copy(ring + cursor.offset + copy.offset, copy.source, copy.bytes, full, reuse);
        }
      }
      copy.source += copy.stride;
      if (prefetches && left == kPrefetchSteps) prefetch_outputs(product, job, piece);
    }
  }
}

// What a step reads, besides its tile.
struct Stage {
  uint64_t tokens;           // As wgmma names them.
  const uint4* multipliers;  // The lane's first.
  bool ends_group;
};

// A warp's way through the ring.
struct Steps {
  const Schedule& schedule;
  const uint8_t* ring;
  Shared& shared;
  uint32_t lane;
  uint64_t ring_descriptor;
  Cursor cursor;

  // Calls take_step(tile, stage, started) for each of the job's steps, with the warp's tile. That calls back once its
  // last product has started, so that the test of the next barrier costs no wait of its own.
  __device__ __forceinline__ void run(const Job& job, const uint8_t* tiles, auto take_step) {
    bool landed = false;
#pragma unroll 1
    for (int step = job.first_step; step < job.end_step; ++step) {
      if (!landed) shared.full[cursor.stage].wait(cursor.lap);
      const Cursor next = cursor.next(schedule);
      const Stage stage{ring_descriptor + static_cast<uint32_t>(cursor.offset) / 16,
                        reinterpret_cast<const uint4*>(ring + cursor.offset + schedule.multipliers_offset) + lane % 4,
                        job.ends_group(step)};
      take_step(tiles + cursor.offset, stage, [&] { landed = shared.full[next.stage].ended(next.lap); });
      if (lane < kClusterBlocks) arrive_in_block(shared.empty[cursor.stage], lane);
      cursor = next;
    }
  }
};

// Calls visitor.template operator()<chunks>().
template <int kMost>
__device__ __forceinline__ void visit_chunks(int chunks, auto visitor) {
  if constexpr (kMost > 1) {
    if (chunks < kMost) return visit_chunks<kMost - 1>(chunks, visitor);
  }
  visitor.template operator()<kMost>();
}

// Only two warps share each scheduler, so nothing hides the latency of a branch. These kinds of tile therefore get a
// loop of their own for each number of chunks. The others share one, which compiles in a fraction of the time.
using CommonFormats = FormatList<Gqh4, Gqh3, Q8_0, Nvfp4>;

template <typename Tile, typename... Fs>
__host__ __device__ constexpr bool is_among(FormatList<Fs...> /*formats*/) {
  return (std::is_same_v<Tile, TileOf<Fs>> || ...);
}

// A Worker holds one job's sums. In a step it decodes a tile and multiplies it by the stage's chunks.
template <typename Worker>
__device__ __forceinline__ void run_job(const Product& product, const Job& job, Format format, const uint8_t* tiles,
                                        const PairTable& table, Steps& steps, Worker& worker) {
  constexpr int kMaxChunks = max_tile_chunks(Worker::kArithmetic);
  const auto decode = [&]<typename Tile>(const uint8_t* source, typename Worker::Fragments& fragments)
      __attribute__((always_inline)) {
    Tile tile;
    tile.load(source, steps.lane);
    worker.decode(tile, table, fragments);
  };
  bool done = false;
  const auto run_own_loop = [&]<typename Tile>() __attribute__((always_inline)) {
    visit_chunks<kMaxChunks>(
        job.chunks, [&]<int kChunks>() __attribute__((always_inline)) {
          steps.run(
              job, tiles, [&](const uint8_t* source, const Stage& stage, auto started) __attribute__((always_inline)) {
                typename Worker::Fragments fragments;
                decode.template operator()<Tile>(source, fragments);
                worker.template multiply<kChunks>(fragments, stage, started);
              });
        });
    done = true;
  };
  if constexpr (Worker::kArithmetic == Arithmetic::kInt8) {
    if (product.expanded) return run_own_loop.template operator()<typename Worker::Expanded>();
  }
  visit_tile(format, run_own_loop, CommonFormats{});
  if (done) return;

  steps.run(
      job, tiles, [&](const uint8_t* source, const Stage& stage, auto started) __attribute__((always_inline)) {
        typename Worker::Fragments fragments;
        const auto decode_other = [&]<typename Tile>() __attribute__((always_inline)) {
          if constexpr (!is_among<Tile>(CommonFormats{})) decode.template operator()<Tile>(source, fragments);
        };
        visit_tile(format, decode_other, TileFormats{});
        visit_chunks<kMaxChunks>(
            job.chunks, [&]<int kChunks>() __attribute__((always_inline)) {
              worker.template multiply<kChunks>(fragments, stage, started);
            });
      });
}

template <typename Worker>
__device__ __forceinline__ void work(const Product& product, int warp, uint8_t* ring, uint8_t* tables, Shared& shared) {
  const Schedule& schedule = product.schedule;
  for (int table = 0; table < product.tables; ++table) {
    fill_table(tables + table * kTableBytes, product.segments[product.table_segments[table]].matrix, threadIdx.x,
               kWorkers);
  }
  sync_threads(kAllWorkers, kWorkers);
  follow_previous_kernel();

  const int group = warp / 4;
  // The shuffles keep the compiler from working these out anew wherever they are used, which is slow.
  const uint64_t descriptor = __shfl_sync(kAllLanes, swizzled_descriptor(ring), 0);
  const uint32_t lane = __shfl_sync(kAllLanes, lane_index(), lane_index());
  Steps steps{schedule, ring, shared, lane, descriptor};
  for (int index = blockIdx.x / kClusterBlocks; index < schedule.jobs; index += schedule.clusters) {
    const Job job(product, index);
    const Strip strip = job.strip(product, group);
    const PackedMatrix& matrix = strip.segment->matrix;
    const PairTable table(tables + strip.segment->table * kTableBytes);
    const uint8_t* tiles = ring + schedule.weights_offset + group * schedule.strip_bytes + warp % 4 * matrix.tile_bytes;
    Worker worker(product, job, strip);
    run_job(product, job, matrix.format, tiles, table, steps, worker);
    if (strip.real) worker.finish(job, strip, shared);
    __syncwarp();  // Without it the compiler takes the cursor, and all that follows from it, out of uniform registers.
  }
}

template <typename Worker>
__global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kWorkers + kGroupThreads, 1)
    multiply(const __grid_constant__ Product product) {
  extern __shared__ __align__(1024) uint8_t ring[];
  uint8_t* tables = ring + product.schedule.stages * product.schedule.stage_bytes;
  auto& shared = *reinterpret_cast<Shared*>(tables + product.tables * kTableBytes);
  if (threadIdx.x < product.schedule.stages) {
    shared.full[threadIdx.x].init(piece_count(Worker::kArithmetic));
    shared.empty[threadIdx.x].init(kClusterBlocks * kWorkers / 32);
    publish_barriers();
  }
  __syncthreads();
  sync_cluster();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), piece = warp - kWorkers / 32;
  if (piece >= 0) {
    shrink_registers<24>();
    if (piece < kMultipliers) {
      load(product, piece, ring, shared);
    } else if constexpr (Worker::kArithmetic == Arithmetic::kInt8) {
      load_multipliers(product, ring, shared);
    }
    sync_cluster();  // A block must outlive the other's arrivals at its barriers.
  } else {
    grow_registers<240>();
    work<Worker>(product, warp, ring, tables, shared);
    sync_cluster();
  }
}

template <typename Worker>
void launch(const Product& product, cudaStream_t stream) {
  const dim3 blocks(product.schedule.clusters * kClusterBlocks);
  launch_overlapped(multiply<Worker>, {blocks, kWorkers + kGroupThreads, product.schedule.shared_bytes, stream},
                    product);
}

}  // namespace nibble::cuda::product
