// Finds each row's candidates in two steps, looks their rows up in the selector's tables, and walks along each span.
#include "backends/cuda/drafting.h"
#include "backends/cuda/embed.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/warp.cuh"
#include "core/error.h"
#include "ops/proposal.h"

namespace nibble::cuda {
namespace {

// A warp picks the best 16 of 512 keys. So a block's 32 warps leave one warp's worth, and so do 32 blocks.
constexpr int kKept = Propose::kMaxCandidates;
constexpr int kLaneKeys = 16;
constexpr int kSliceTokens = 32 * 32 * kLaneKeys;
constexpr int kMaxSlices = 32;
static_assert(kKept == kLaneKeys);

// Larger for a larger logit, and then for a smaller id. No key is 0.
__device__ uint64_t candidate_key(float logit, int token) {
  return uint64_t{key_of(logit + 0.0F)} << 32 | ~static_cast<uint32_t>(token);  // Adding turns −0 into 0.
}
__device__ int token_of(uint64_t key) { return static_cast<int>(~static_cast<uint32_t>(key)); }

// Lane i, up to kKept, gets the i-th largest of the warp's keys, or 0 if there are too few.
__device__ uint64_t best_of_warp(const uint64_t (&keys)[kLaneKeys]) {
  uint64_t own = 0, taken = ~uint64_t{0};
#pragma unroll 1
  for (int place = 0; place < kKept; ++place) {
    uint64_t best = 0;
#pragma unroll
    for (const uint64_t key : keys) best = key < taken && key > best ? key : best;
    const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(best >> 32));
    taken = uint64_t{high} << 32 | __reduce_max_sync(kAllLanes, best >> 32 == high ? static_cast<uint32_t>(best) : 0);
    if (lane_index() == place) own = taken;
  }
  return own;
}

__device__ uint64_t best_of_list(const uint64_t* list, int count) {
  uint64_t keys[kLaneKeys];
#pragma unroll
  for (int i = 0; i < kLaneKeys; ++i) keys[i] = i * 32 + lane_index() < count ? list[i * 32 + lane_index()] : 0;
  return best_of_warp(keys);
}

__global__ void __launch_bounds__(1024) best_of_slices(TensorView logits, int tokens, uint64_t* slice_keys) {
  __shared__ uint64_t warp_keys[32 * kKept];
  follow_previous_kernel();
  uint64_t keys[kLaneKeys];
#pragma unroll
  for (int i = 0; i < kLaneKeys; ++i) {
    const int token = blockIdx.y * kSliceTokens + i * 1024 + threadIdx.x;
    keys[i] = token < tokens ? candidate_key(logits.row(blockIdx.x)[token], token) : 0;
  }
  const uint64_t of_warp = best_of_warp(keys);
  if (lane_index() < kKept) warp_keys[threadIdx.x / 32 * kKept + lane_index()] = of_warp;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  const uint64_t of_slice = best_of_list(warp_keys, 32 * kKept);
  if (lane_index() < kKept) slice_keys[(blockIdx.x * gridDim.y + blockIdx.y) * kKept + lane_index()] = of_slice;
}

struct Walk {
  TensorView logits;
  TensorView out;
  bool ahead;
  int32_t* candidates;
  TensorView gates;  // Null without a selector.
  TensorView predecessors;
  TensorView successors;
  int32_t* chosen;
};

// A row that keeps its own token has that as its candidates.
__global__ void best_of_rows(const uint64_t* slice_keys, int slices, Walk walk,
                             const __grid_constant__ BatchView batch) {
  const int row = blockIdx.x;
  const SpanView& span = batch.span_of(row);
  follow_previous_kernel();
  const uint64_t key = best_of_list(slice_keys + row * slices * kKept, slices * kKept);
  int token = lane_index() < walk.out.cols ? token_of(key) : 0;
  if (lane_index() < walk.out.cols) walk.out.row(row)[lane_index()] = static_cast<float>(token);
  if (!walk.ahead && row == span.first_row) token = batch.token(span, span.position);
  if (lane_index() < kKept) walk.candidates[row * kKept + lane_index()] = token;
}

struct Rules {
  Sampling of_span[kMaxSpans];
};

// A block takes a span. A warp scores one candidate, and then every warp makes the same choice among the scores.
__global__ void __launch_bounds__(32 * kKept)
    walk_spans(Walk walk, const __grid_constant__ Rules rules, const __grid_constant__ BatchView batch) {
  __shared__ float all_scores[2][kKept];  // Rows alternate, so one barrier a row is enough.
  const SpanView& span = batch.spans[blockIdx.x];
  const int warp = threadIdx.x / 32, count = walk.out.cols, own = min(lane_index(), count - 1);
  follow_previous_kernel();
  int winner = 0;
  for (int index = 0; index < span.rows; ++index) {
    const int row = span.first_row + index, position = span.position + index + (walk.ahead ? 1 : 0);
    const int32_t* candidates = walk.candidates + row * kKept;
    if (walk.ahead || index > 0) {
      float* scores = all_scores[index % 2];
      const float logit = walk.logits.row(row)[candidates[warp]];
      float affinity = 0;
      for (int col = lane_index(); col < walk.gates.cols; col += 32) {
        affinity += walk.predecessors.row((row - 1) * kKept + winner)[col] * walk.gates.row(row)[col] *
                    walk.successors.row(row * kKept + warp)[col];
      }
      affinity = warp_sum(affinity);
      if (lane_index() == 0) scores[warp] = logit + affinity;
      __syncthreads();
      const float value = candidate_value(scores, count, own, candidates[own], rules.of_span[blockIdx.x], position - 1);
      winner = max(0, __ffs(__ballot_sync(kAllLanes, value == warp_max(value))) - 1);
    }
    if (threadIdx.x == 0) walk.chosen[row] = batch.drafted(span, position) = candidates[winner];
  }
}

}  // namespace

Proposer::Proposer(const Propose& op, const Resources& resources, Arena& arena)
    : op_(op), resources_(resources), slices_(ceil_div(op.tokens, kSliceTokens)) {
  if (slices_ > kMaxSlices) {
    throw InvalidInput("a GPU drafts among at most {} tokens, not {}; use --draft ngram", kMaxSlices * kSliceTokens,
                       op.tokens);
  }
  const int64_t entries = resources.limits.decode_rows * kKept;
  slice_keys_ = arena.take<uint64_t>(entries * slices_);
  candidates_ = arena.take<int32_t>(entries);
  if (!op.selector) return;
  for (TensorView* rows : {&predecessors_, &successors_}) {
    *rows = resources.tensor(op.selector->gates);
    rows->data = arena.take<float>(entries * rows->stride);
  }
}

void Proposer::run(const Batch& batch, const BatchView& view, int32_t* chosen, cudaStream_t stream) const {
  const Walk walk{.logits = resources_.tensor(op_.logits),
                  .out = resources_.tensor(op_.out),
                  .ahead = op_.ahead,
                  .candidates = candidates_,
                  .gates = op_.selector ? resources_.tensor(op_.selector->gates) : TensorView{},
                  .predecessors = predecessors_,
                  .successors = successors_,
                  .chosen = chosen};
  launch_overlapped(best_of_slices, {dim3(view.rows, slices_), 1024, 0, stream}, walk.logits, op_.tokens, slice_keys_);
  const uint64_t* keys = slice_keys_;
  launch_overlapped(best_of_rows, {dim3(view.rows), 32, 0, stream}, keys, slices_, walk, view);
  if (op_.selector) {
    look_up_rows(resources_.weights[op_.selector->predecessors], candidates_, view.rows * kKept, predecessors_, stream);
    look_up_rows(resources_.weights[op_.selector->successors], candidates_, view.rows * kKept, successors_, stream);
  }
  Rules rules;
  for (int span = 0; span < view.span_count; ++span) rules.of_span[span] = batch.spans[span].sampling;
  launch_overlapped(walk_spans, {dim3(view.span_count), 32 * kKept, 0, stream}, walk, rules, view);
}

}  // namespace nibble::cuda
