// Attention for prompt rows. One kernel prepares the heads; a second is flash attention over the pages.
//
// The queries that share a KV head are packed token after token, head after head, and cut into bundles of 128. A block
// serves a bundle: two warpgroups take 64 queries each, and a third brings in the pages. A batch that would leave half
// of the card idle has bundles of 64 instead, and so have the portable kernels, for want of registers.
//
// Keys are cut into segments at absolute positions. Each segment is summed from nothing, and the results are folded
// from left to right through scratch memory. So the bits are the same whether one block walks all segments of a bundle
// or, when bundles are too few to fill the card, each segment has its own.
#include <algorithm>
#include <cuda/atomic>
#include <span>

#include "backends/cuda/heads.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/prompt/fragments.cuh"
#include "backends/cuda/prompt/mixers.h"

namespace nibble::cuda {
namespace {

constexpr int kBundleTiles = kHopper ? 2 : 1;
constexpr int kBundleRows = kBundleTiles * kTileRows;
constexpr int kBundleWarps = kBundleRows / 16;
constexpr int kThreads = (kBundleTiles + 1) * kWarpgroup;
constexpr int kSegmentPages = 128;  // Long enough that a fold costs a few percent of a segment.
constexpr int kMostSmallBundles = Card{}.multiprocessors;
constexpr int kPreparingWarps = 8;

// Scratch holds each of these for every bundle.
struct BundleBytes {
  NIBBLE_HOST_DEVICE static int queries(int size) { return kBundleRows * size * 2; }
  // For each thread, its sums and then four floats of Softmax.
  NIBBLE_HOST_DEVICE static int folded(int size) { return kBundleWarps * 32 * (size / 2 + 4) * 4; }
  static constexpr int kProgress = kBundleWarps * sizeof(int);  // The segments that each warp has folded.
};

NIBBLE_HOST_DEVICE int bundles_of(const AttentionView& op, int rows, int tiles) {
  return ceil_div(ceil_div(rows * op.group(), kTileRows), tiles) * op.kv_heads;
}

struct Job {
  AttentionView op;
  BatchView batch;
  MixerCall call;
  int tiles;    // Of a bundle: 1 or 2.
  int bundles;  // Numbered by span, then by position, then by KV head.
  int splits;   // Blocks to a bundle. If there are several, each takes segment blockIdx.y.

  NIBBLE_HOST_DEVICE int bundles_in(const SpanView& span) const { return bundles_of(op, span.rows, tiles); }
  __device__ uint8_t* queries(int bundle) const {
    return static_cast<uint8_t*>(call.scratch) + int64_t{bundle} * BundleBytes::queries(op.padded_size);
  }
  __device__ int* progress(int bundle) const {
    return reinterpret_cast<int*>(queries(bundles)) + bundle * kBundleWarps;
  }
  __device__ float4* folded(int bundle) const {
    return reinterpret_cast<float4*>(progress(round_up(bundles, 4))) +
           int64_t{bundle} * (BundleBytes::folded(op.padded_size) / 16);
  }
};

// A warp takes one query, key or value head of row blockIdx.x.
__global__ void __launch_bounds__(kPreparingWarps * 32) prepare_heads(const __grid_constant__ Job job) {
  __shared__ __align__(16) float rope_scratch[kPreparingWarps][Head::kMaxSize];
  const AttentionView& op = job.op;
  const SpanView* span = job.batch.spans;
  int first_bundle = 0;
  for (; blockIdx.x >= span->first_row + span->rows; ++span) first_bundle += job.bundles_in(*span);
  const int row = blockIdx.x - span->first_row, position = span->position + row;
  const int warp = warp_index(), index = blockIdx.y * kPreparingWarps + warp;
  const int key_head = index - op.heads, value_head = key_head - op.kv_heads;
  follow_previous_kernel();
  if (value_head >= op.kv_heads) return;

  const bool is_query = key_head < 0;
  const Bfloat16* in =
      job.call.in + int64_t{blockIdx.x} * job.call.in_stride + (is_query ? op.query_col(index) : op.key_col(key_head));
  Head head;
#pragma unroll
  for (int part = 0; part < Head::kParts; ++part) {
    const int dimension = Head::dimension(part);
    head.parts[part] =
        unpack_bf16(dimension < op.head_size ? *reinterpret_cast<const uint2*>(in + dimension) : uint2{});
  }
  if (value_head >= 0) return head.store(op, op.value_tile(job.batch.page(*span, position), value_head), position);
  head.normalize(op, is_query ? op.query_norm : op.key_norm, is_query ? op.query_epsilon : op.key_epsilon);
  head.rotate(op, position, rope_scratch[warp]);
  if (!is_query) return head.store(op, op.key_tile(job.batch.page(*span, position), key_head), position);

  const int packed = row * op.group() + index % op.group();
  const int tile = packed / kTileRows, pairs = job.tiles - 1;
  const int bundle = first_bundle + (tile >> pairs) * op.kv_heads + index / op.group();
  head.store_halves(op, job.queries(bundle) + (tile & pairs) * BundleBytes::queries(op.padded_size) / 2,
                    packed % kTileRows);
  if (packed % kTileRows == 0 && lane_index() < kBundleWarps) job.progress(bundle)[lane_index()] = 0;
}

// What a block has to do. Rows of a bundle past its span's end compute nonsense, which nothing stores.
struct Work {
  int bundle;
  int kv_head;
  SpanView span;
  int first_packed;  // Among the span's queries of this KV head.
  int warps;         // Of the warpgroups that have queries.
  int pages;         // That the bundle's last query sees.
  int first_page;
  int end_page;

  __device__ explicit Work(const Job& job) : bundle(job.bundles - 1 - blockIdx.x) {  // The longest start first.
    const AttentionView& op = job.op;
    int index = 0, rest = bundle;
    for (; rest >= job.bundles_in(job.batch.spans[index]); ++index) rest -= job.bundles_in(job.batch.spans[index]);
    span = job.batch.spans[index];
    kv_head = rest % op.kv_heads;
    first_packed = rest / op.kv_heads * job.tiles * kTileRows;
    const int queries = min(job.tiles * kTileRows, span.rows * op.group() - first_packed);
    warps = ceil_div(queries, kTileRows) * kWarpgroup / 32;
    pages = (span.position + (first_packed + queries - 1) / op.group()) / kPageTokens + 1;
    first_page = blockIdx.y * kSegmentPages;
    end_page = job.splits > 1 ? min(pages, first_page + kSegmentPages) : pages;
  }
};

// The key tiles or the value tiles on their way through shared memory. Page p uses stage p mod kStages.
template <int kSize>
struct Ring {
  static constexpr int kStages = kHopper ? std::min(4, 512 / kSize) : 256 / kSize;
  static constexpr int kFillers = 64;  // Threads.
  static_assert(kSegmentPages % (2 * kStages) == 0, "every segment must start on an even phase of stage 0");

  Barrier full[kStages];
  Barrier empty[kStages];
  Barrier staged;

  __device__ void init(int kv_bits, int readers) {
    for (Barrier& barrier : full) barrier.init(kv_bits == 8 ? kFillers / 32 : 1);
    for (Barrier& barrier : empty) barrier.init(readers);
    staged.init(1);
  }
  __device__ void await_room(unsigned page) const { empty[page % kStages].wait(page / kStages - 1); }
  __device__ void await(unsigned page) const { full[page % kStages].wait(page / kStages); }
  __device__ void release(unsigned page) { empty[page % kStages].arrive_for_warp(); }
};

template <int kSize>
struct Shared {
  static constexpr int kStages = Ring<kSize>::kStages;
  static constexpr int kKeys = 0, kValues = 1;

  HalfTile<kSize> queries[kBundleTiles];  // At the end, the outputs.
  HalfTile<kSize> tiles[2][kStages];
  uint8_t staging[2][kHopper ? kPageTokens * (kSize + 2) : 16];  // An 8-bit tile before it is widened.
  Ring<kSize> rings[2];
  Barrier queries_full;
};

// Eight bytes of an 8-bit tile as float16.
__device__ uint4 widen_eight(uint32_t low, uint32_t high, __half2 scale) {
  constexpr uint32_t kFirst = 0x4140, kSecond = 0x4342;
  return {widen(low, kFirst, scale), widen(low, kSecond, scale), widen(high, kFirst, scale),
          widen(high, kSecond, scale)};
}

// A thread takes a row, so the swizzles keep both its loads and its stores clear of its neighbours' banks.
template <int kSize>
__device__ __forceinline__ void widen_row(const AttentionView& op, const uint8_t* bytes, int row,
                                          HalfTile<kSize>& tile) {
  const __half2 scale = __half2half2(reinterpret_cast<const __half*>(bytes + kPageTokens * kSize)[row]);
#pragma unroll(kHopper ? 2 : kSize / 16)
  for (int col = 0; col < kSize; col += 16) {
    const auto* place = reinterpret_cast<const uint4*>(bytes + op.byte_offset(row, col));
    const uint4 sixteen = kHopper ? *place : __ldg(place);
    tile.template at<uint4>(row, col) = widen_eight(sixteen.x, sixteen.y, scale);
    tile.template at<uint4>(row, col + 8) = widen_eight(sixteen.z, sixteen.w, scale);
  }
}

// Two warps keep the ring of keys or of values full. Only Hopper has room to stage an 8-bit tile.
template <int kSize>
__device__ void fill_ring(const Job& job, const Work& work, Shared<kSize>& shared, int side) {
  constexpr int kFillers = Ring<kSize>::kFillers, kStages = Ring<kSize>::kStages;
  const AttentionView& op = job.op;
  Ring<kSize>& ring = shared.rings[side];
  const int thread = threadIdx.x % kFillers;
  const auto source = [&](int page) {
    return op.key_tile(job.batch.page(work.span, page * kPageTokens), work.kv_head) + side * op.tile_bytes();
  };
  const auto copy = [&](void* target, const uint8_t* tile, Barrier& barrier) {
    fetch(barrier, Transfer{target, tile, static_cast<uint32_t>(op.tile_bytes())});
  };
  if (op.kv_bits != 8) {
    if (thread >= kCopiers) return;
    for (unsigned page = work.first_page; page < work.end_page; ++page) {
      const uint8_t* tile = source(page);
      if constexpr (!kHopper) prefetch(tile, op.tile_bytes());
      ring.await_room(page);
      copy(&shared.tiles[side][page % kStages], tile, ring.full[page % kStages]);
    }
    return;
  }
  if (kHopper && thread == 0) copy(shared.staging[side], source(work.first_page), ring.staged);
  for (unsigned page = work.first_page; page < work.end_page; ++page) {
    const uint8_t* bytes = kHopper ? shared.staging[side] : source(page);
    const uint8_t* next = source(min(page + 1, work.end_page - 1));
    kHopper ? ring.staged.wait(page) : prefetch(next, op.tile_bytes());
    ring.await_room(page);
    widen_row(op, bytes, thread, shared.tiles[side][page % kStages]);
    fence_async_shared();
    ring.full[page % kStages].arrive_for_warp();
    if constexpr (kHopper) {
      sync_threads(1 + side, kFillers);
      if (thread == 0 && page + 1 < work.end_page) copy(shared.staging[side], next, ring.staged);
    }
  }
}

// The running softmax of a thread's two rows. A weight is 2^(scaled score − reference).
struct Softmax {
  // The reference follows the largest score only when that leads by this much, so the sums are seldom rescaled.
  static constexpr float kSlack = 8;

  float reference[2] = {-1e30F, -1e30F};
  float total[2] = {};  // Of this thread's columns.

  // Turns scores into weights, and returns the factors that earlier sums need.
  __device__ __forceinline__ float2 weigh(Sums<kPageTokens>& scores, float scale) {
    float factors[2], own_largest[2] = {-INFINITY, -INFINITY};
    scores.update([&](float2 pair, int index) {
      own_largest[index % 2] = fmaxf(own_largest[index % 2], fmaxf(pair.x, pair.y));
      return pair;
    });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float largest = __fmul_rn(warp_max<4>(own_largest[row]), scale);
      const float next = largest > reference[row] + kSlack ? largest : reference[row];
      factors[row] = fast_exp2(reference[row] - next);
      reference[row] = next;
      total[row] = __fmul_rn(total[row], factors[row]);
    }
    scores.update([&](float2 pair, int index) {
      const float offset = -reference[index % 2];
      pair = {fast_exp2(fmaf(pair.x, scale, offset)), fast_exp2(fmaf(pair.y, scale, offset))};
      total[index % 2] += pair.x + pair.y;
      return pair;
    });
    return {factors[0], factors[1]};
  }
};

// A warpgroup's 64 queries.
template <int kSize>
class Attender {
 public:
  __device__ __forceinline__ Attender(const Job& job, const Work& work, Shared<kSize>& shared, int half)
      : job_(job), work_(work), shared_(shared), half_(half), scale_(kLog2E * rsqrtf(job.op.head_size)) {}

  __device__ __forceinline__ void run() {
    shared_.queries_full.wait(0);
    for (int page = work_.first_page; page < work_.end_page; page += kSegmentPages) {
      sum_segment(page, min(page + kSegmentPages, work_.end_page));
      if (page > 0) fold_earlier(page / kSegmentPages);
      if (page + kSegmentPages < work_.pages) save(page / kSegmentPages + 1);
    }
    if (work_.end_page == work_.pages) write_outputs();
  }

 private:
  // Query columns kept in registers. Reading all of them for every page would saturate shared memory.
  static constexpr int kHeldCols = std::min(kSize, 128);
  static constexpr int kKeys = Shared<kSize>::kKeys, kValues = Shared<kSize>::kValues;

  __device__ int packed(int row) const { return work_.first_packed + half_ * kTileRows + row; }
  __device__ int position(int row) const { return work_.span.position + packed(row) / job_.op.group(); }

  // On Hopper, a page's softmax overlaps the product of the previous page's weights and values.
  __device__ __forceinline__ void sum_segment(int first_page, int end_page) {
    const int first_masked = (position(0) + 1) / kPageTokens;
    Sums<kPageTokens> scores;
    Halves<kPageTokens> weights;
    const auto weigh = [&](int page) {
      shared_.rings[kKeys].release(page);
      if (page >= first_masked) mask(scores, page);
      return softmax_.weigh(scores, scale_);
    };
    const auto await_values = [&](int page) {
      await_products(sums_);
      shared_.rings[kValues].release(page);
    };
    const auto rescale = [&](float2 factors) {
      if (__any_sync(kAllLanes, factors.x != 1 || factors.y != 1)) {
        sums_.update([&](float2 pair, int index) { return pair * (index % 2 ? factors.y : factors.x); });
      }
    };
    held_.load(shared_.queries[half_]);
    softmax_ = {};
    sums_.clear();
    if constexpr (kHopper) {
      start_scores(scores, first_page);
      await_products(scores);
      weigh(first_page);
      weights.pack(scores);
      for (int page = first_page + 1; page < end_page; ++page) {
        start_scores(scores, page);
        start_values(weights, page - 1);
        await_products<1>(scores);
        const float2 factors = weigh(page);
        // This wait has already succeeded. Its branch stops the assembler from moving the next one above the softmax.
        pin(scores.values);
        shared_.rings[kValues].await(page - 1);
        await_values(page - 1);
        weights.pack(scores);
        rescale(factors);
      }
      start_values(weights, end_page - 1);
      await_values(end_page - 1);
    } else {
      for (int page = first_page; page < end_page; ++page) {
        start_scores(scores, page);
        rescale(weigh(page));
        weights.pack(scores);
        start_values(weights, page);
        await_values(page);
      }
    }
  }

  __device__ __forceinline__ void start_scores(Sums<kPageTokens>& scores, unsigned page) {
    const HalfTile<kSize>& keys = shared_.tiles[kKeys][page % Ring<kSize>::kStages];
    shared_.rings[kKeys].await(page);
    begin_products(scores);
    multiply_transposed(scores, Keep::Zero, held_, keys);
    multiply_transposed<kHeldCols>(scores, Keep::One, shared_.queries[half_], keys);
    end_products();
  }

  __device__ __forceinline__ void start_values(const Halves<kPageTokens>& weights, unsigned page) {
    shared_.rings[kValues].await(page);
    begin_products(sums_);
    multiply(sums_, Keep::One, weights, shared_.tiles[kValues][page % Ring<kSize>::kStages]);
    end_products();
  }

  __device__ __forceinline__ void mask(Sums<kPageTokens>& scores, int page) const {
    const int first_key = page * kPageTokens + fragment_col(0);
    const int last_seen[2] = {position(fragment_row(0)) - first_key, position(fragment_row(1)) - first_key};
    scores.update([&](float2 pair, int index) {
      const int key = index / 2 * 8, last = last_seen[index % 2];
      return float2{key <= last ? pair.x : -INFINITY, key < last ? pair.y : -INFINITY};
    });
  }

  // Each thread reads back only what the same thread of some block saved.
  using Piece = float4[kBundleWarps * 32];
  __device__ Piece* folded() const { return reinterpret_cast<Piece*>(job_.folded(work_.bundle) + threadIdx.x); }
  __device__ auto progress() const {
    return ::cuda::atomic_ref<int, ::cuda::thread_scope_device>(job_.progress(work_.bundle)[threadIdx.x / 32]);
  }

  __device__ __forceinline__ void save(int segments) {
    Piece* pieces = folded();
#pragma unroll
    for (int piece = 0; piece < kSize / 8; ++piece)
      __stcg(pieces[piece], join(sums_.pair(2 * piece), sums_.pair(2 * piece + 1)));
    __stcg(pieces[kSize / 8], {softmax_.reference[0], softmax_.reference[1], softmax_.total[0], softmax_.total[1]});
    if (job_.splits == 1) return;
    __syncwarp();
    if (lane_index() == 0) progress().store(segments, ::cuda::memory_order_release);
  }

  // A segment that a row cannot see has no weight, and leaves the earlier sums exactly as they were.
  __device__ __forceinline__ void fold_earlier(int segments) {
    // Blocks start in the order of their numbers, so the one waited for is running or done.
    if (job_.splits > 1) spin_until([&] { return progress().load(::cuda::memory_order_acquire) == segments; });
    __syncwarp();
    const Piece* pieces = folded();
    const float4 earlier = __ldcg(pieces[kSize / 8]);
    float theirs[2], ours[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float reference = row ? earlier.y : earlier.x, next = fmaxf(reference, softmax_.reference[row]);
      theirs[row] = fast_exp2(reference - next);
      ours[row] = fast_exp2(softmax_.reference[row] - next);
      softmax_.reference[row] = next;
      softmax_.total[row] = fmaf(row ? earlier.w : earlier.z, theirs[row], softmax_.total[row] * ours[row]);
    }
#pragma unroll
    for (int piece = 0; piece < kSize / 8; ++piece) {
      const float4 own = join(sums_.pair(2 * piece) * ours[0], sums_.pair(2 * piece + 1) * ours[1]);
      const float4 sum = fma(__ldcg(pieces[piece]), {theirs[0], theirs[0], theirs[1], theirs[1]}, own);
      sums_.set_pair(2 * piece, {sum.x, sum.y});
      sums_.set_pair(2 * piece + 1, {sum.z, sum.w});
      if (piece % 16 == 15) __syncwarp();  // Or the compiler starts more loads than it has registers for.
    }
  }

  // Through shared memory, so that a warp reads gates and writes outputs a whole row at a time.
  __device__ __forceinline__ void write_outputs() {
    const AttentionView& op = job_.op;
    const float inverse[2] = {1 / warp_sum<4>(softmax_.total[0]), 1 / warp_sum<4>(softmax_.total[1])};
    HalfTile<kSize>& tile = shared_.queries[half_];
    Halves<kSize> outputs;
    outputs.pack(sums_, [&](float2 pair, int index) { return pair * inverse[index % 2]; });
    sync_threads(3 + half_, kWarpgroup);
    outputs.store(tile);
    __syncwarp();

    // Lane i works out where the warp's row i lies, relative to the bundle's first token.
    constexpr int kParts = ceil_div(kSize, 128);
    const int first_token = work_.first_packed / op.group(), query = packed(first_row_of_warp() + lane_index());
    const int token = query / op.group() - first_token, head = work_.kv_head * op.group() + query % op.group();
    const int gate_offset = token * job_.call.in_stride + op.gate_col(head);
    const int out_offset = token * job_.call.out_stride + head * op.head_size;
    const int64_t first_row = work_.span.first_row + first_token;
    const Bfloat16* in = job_.call.in + first_row * job_.call.in_stride;
    Bfloat16* out = job_.call.out + first_row * job_.call.out_stride;
    const int rows = work_.span.rows * op.group() - packed(first_row_of_warp());
    const auto for_each_piece = [&](int lane_offset, auto visit) {
#pragma unroll
      for (int row = 0; row < 16; ++row) {
        const int offset = __shfl_sync(kAllLanes, lane_offset, row);
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          visit(row, part, offset + Head::dimension(part), row < rows && Head::dimension(part) < op.head_size);
        }
      }
    };
    uint2 gates[16][kParts];
    for_each_piece(gate_offset, [&](int row, int part, int offset, bool exists) {
      constexpr uint32_t kInfinities = 0x7f807f80;  // An open gate.
      gates[row][part] =
          exists && op.gated ? __ldcg(reinterpret_cast<const uint2*>(in + offset)) : uint2{kInfinities, kInfinities};
    });
    for_each_piece(out_offset, [&](int row, int part, int offset, bool exists) {
      const float4 value =
          unpack_f16(tile.template at<uint2>(first_row_of_warp() + row, Head::dimension(part) % kSize));
      store_if(exists, out + offset, pack_bf16(value * sigmoid(unpack_bf16(gates[row][part]))));
    });
  }

  const Job& job_;
  const Work& work_;
  Shared<kSize>& shared_;
  int half_;
  float scale_;
  Halves<kHeldCols> held_;
  Softmax softmax_;
  Sums<kSize> sums_;
};

template <int kSize>
__global__ void __launch_bounds__(kThreads, 1) attend(const __grid_constant__ Job job) {
  auto& shared = dynamic_shared<Shared<kSize>>();
  const Work work(job);
  if (threadIdx.x == 0) {
    for (Ring<kSize>& ring : shared.rings) ring.init(job.op.kv_bits, work.warps);
    shared.queries_full.init(1);
    fence_async_shared();
  }
  __syncthreads();
  follow_previous_kernel();
  if (work.first_page >= work.pages) return;

  if (const int warp = warp_index(); warp < kBundleWarps) {
    grow_registers<240>();
    if (warp < work.warps) Attender<kSize>(job, work, shared, warp / 4).run();
  } else {
    shrink_registers<24>();
    if (threadIdx.x - kBundleWarps * 32 < kCopiers) {
      const uint32_t bytes = work.warps / 4 * sizeof(HalfTile<kSize>);
      fetch(shared.queries_full, Transfer{shared.queries, job.queries(work.bundle), bytes});
    }
    fill_ring(job, work, shared, warp / 2 % 2);
    finish_fetching();
  }
}

template <int kSize>
void launch_attend(const Job& job) {
  static_assert(sizeof(Shared<kSize>) <= kSharedLimit);
  const dim3 blocks(job.bundles, job.splits);
  launch_overlapped(attend<kSize>, {blocks, kThreads, sizeof(Shared<kSize>), job.call.stream}, job);
}

// Chooses how the work is spread, which never changes a result.
Job plan_job(const AttentionView& op, const BatchView& batch, const MixerCall& call) {
  const std::span spans(batch.spans, batch.span_count);
  const int cores = call.card.multiprocessors;
  int pages = 0, small_bundles = 0;
  for (const SpanView& span : spans) {
    pages = std::max(pages, ceil_div(span.position + span.rows, kPageTokens));
    small_bundles += bundles_of(op, span.rows, 1);
  }
  const int segments = ceil_div(pages, kSegmentPages);
  Job job{op, batch, call, small_bundles * segments <= std::min(cores, kMostSmallBundles) ? 1 : kBundleTiles};

  int64_t visits = 0;  // Of a page by a bundle.
  for (const SpanView& span : spans) {
    job.bundles += job.bundles_in(span);
    visits += int64_t{job.bundles_in(span)} * ceil_div(span.position + span.rows / 2, kPageTokens);
  }
  // The pages that the busiest multiprocessor sees either way. Splitting must also pay for starting more blocks.
  const int64_t whole = std::max<int64_t>(pages, visits / job.bundles * ceil_div(job.bundles, cores));
  const int64_t split = visits / cores + kSegmentPages / 2;
  job.splits = 10 * whole > 11 * split ? segments : 1;
  return job;
}

}  // namespace

template <>
int64_t PromptMixer<kKernelSet, AttentionView>::scratch_bytes(const AttentionView& op, const Limits& limits) {
  const int spans = std::min({limits.slots, limits.prompt_rows, kMaxSpans});
  const auto most = [&](int tiles) {
    return bundles_of(op, limits.prompt_rows, tiles) + std::max(spans - 1, 0) * op.kv_heads;
  };
  const int64_t bundles = round_up(std::max(most(kBundleTiles), std::min(most(1), kMostSmallBundles)), 4);
  const bool folds = limits.context > kSegmentPages * kPageTokens;
  return bundles * (BundleBytes::queries(op.padded_size) + BundleBytes::kProgress +
                    (folds ? BundleBytes::folded(op.padded_size) : 0));
}

template <>
void PromptMixer<kKernelSet, AttentionView>::run(const AttentionView& op, const BatchView& batch,
                                                 const MixerCall& call) {
  const Job job = op.heads > 0 ? plan_job(op, batch, call) : Job{op, batch, call, 1};
  const dim3 heads(batch.rows, ceil_div(op.heads + 2 * op.kv_heads, kPreparingWarps));
  launch_overlapped(prepare_heads, {heads, kPreparingWarps * 32, 0, call.stream}, job);
  if (op.heads == 0) return;
  const auto launch = op.padded_size == 64    ? launch_attend<64>
                      : op.padded_size == 128 ? launch_attend<128>
                                              : launch_attend<256>;
  launch(job);
}

}  // namespace nibble::cuda
