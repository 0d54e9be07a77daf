// DeltaNet for decode rows. A block takes one value head of one span through the convolution, the gates, the
// recurrence and the norm. It reads the state once, and writes it once in kJournalRows positions.
//
// The recurrence is in its chunk form. With S the state at the chunk's start, G the summed log decays and
// D(i, j) = exp(G(i) − G(j)), row i has
//
//   change(i) = beta(i) · (v(i) − exp(G(i)) S k(i) − Σ over j < i of D(i, j) · k(i)·k(j) · change(j))
//   out(i)    = exp(G(i)) S q(i) + Σ over j ≤ i of D(i, j) · q(i)·k(j) · change(j)
//
// Chunks lie at absolute positions, and a chunk's earlier rows come from the journal with the bits they were computed
// with. So a row's result is the same whether those were in this batch or in another.
#pragma once

#include "backends/cuda/decode/block.cuh"
#include "backends/cuda/decode/head_state.cuh"
#include "backends/cuda/decode/rows.cuh"

namespace nibble::cuda::decode {

__device__ inline int chunk_start(const SpanView& span) { return span.position / kJournalRows * kJournalRows; }
__device__ inline uint32_t last_first() { return gridDim.x - 1 - blockIdx.x; }
__device__ inline bool has_idle_half(const Recur& task, const BatchView& batch) {
  return batch.span_count == 1 && 2 * task.op.value_heads <= gridDim.x;
}
__device__ inline bool folds_ahead(const Recur& task, const BatchView& batch) {
  return has_idle_half(task, batch) && last_first() < task.next.value_heads &&
         batch.spans[0].folded < chunk_start(batch.spans[0]);
}

// An item is one head of one span.
__device__ inline void prefetch_head(const DeltaNetView& op, const BatchView& batch, uint32_t item) {
  if (item >= batch.span_count * op.value_heads) return;
  const SpanView& span = batch.spans[item / op.value_heads];
  const int head = item % op.value_heads;
  prefetch(op.state(span.slot, head), HeadState::kBytes);
#pragma unroll 1
  for (int chunk = span.folded / kJournalRows; chunk * kJournalRows < span.position; ++chunk) {
    prefetch(op.journal(span.slot, head, chunk), sizeof(DeltaNetView::Journal));
  }
}

__device__ inline void prefetch_deltanet(const Recur& task, const BatchView& batch) {
  const DeltaNetView& op = task.op;
  const bool folds = folds_ahead(task, batch);
  prefetch_head(folds ? task.next : op, batch, folds ? last_first() : blockIdx.x);
  prefetch_share(op.convolution, op.channels() * DeltaNet::kTaps);
#pragma unroll 1
  for (int position = max(batch.spans[0].position - DeltaNet::kTaps + 1, 0); position < batch.spans[0].position;
       ++position) {
    prefetch_share(op.history(batch.spans[0].slot, position), op.channels());
  }
  prefetch_share(op.norm, DeltaNetView::kSize);
  prefetch_share(op.decay, op.value_heads);
  prefetch_share(op.step_bias, op.value_heads);
}

template <int kWidth>
class HeadStep {
 public:
  __device__ HeadStep(Worker<kWidth>& worker, const Recur& task, const SpanView& span, int head)
      : worker_(worker),
        task_(task),
        op_(task.op),
        span_(span),
        head_(head),
        warp_(worker.warp()),
        scratch_(worker.template scratch<Scratch>()),
        state_(op_, span, max(span.folded, chunk_start(span)), head, scratch_.journal),
        col_(own_col()) {}

  __device__ __forceinline__ void run() {
    fetch_parameters();
    state_.fetch_journal(span_.position / kJournalRows);
    state_.load();
    for (group_ = 0; group_ < span_.rows; group_ += kRows) {
      group_rows_ = min(kRows, span_.rows - group_);
      for (int row = own_row(); row < group_rows_; row += 4 * kGathered) gather(row);
      wait_for_copies();
      worker_.sync();
      for (done_ = 0; done_ < group_rows_; done_ += rows_) {
        first_ = position(done_) % kJournalRows;
        rows_ = min(kJournalRows - first_, group_rows_ - done_);
        part() == kScalars ? sum_decays() : convolve();
        worker_.sync();
        for (int tile = first_ / 8; tile * 8 < first_ + rows_; ++tile) multiply(tile);
        worker_.sync();
        const int row = kWorkerWarps - 1 - warp_;
        if (warp_ < kSize / 32) solve();
        const float4 gate = row < rows_ ? read_gate(row) : float4{};
        worker_.sync();
        if (row < rows_) emit(row, gate);
        if (group_ + done_ + rows_ == span_.rows) return;
        if (first_ + rows_ == kJournalRows) state_.fold(kJournalRows);
        worker_.sync();
      }
      if (kWidth == kRows) return;
      if (part() != kScalars && own_row() < kPast) past(0) = past(kRows);
      worker_.sync();
    }
  }

 private:
  static constexpr int kSize = DeltaNetView::kSize;
  static constexpr int kPast = DeltaNet::kTaps - 1;
  // Rows are fetched in groups, by four warps for each part. Then they go through their chunks.
  static constexpr int kRows = std::min(kWidth, kJournalRows);
  // Rows that a warp fetches at once. From the second group on, the state takes up the registers for more.
  static constexpr int kGathered = kWidth == 16 ? 4 : 2;
  enum Part { kQuery, kKey, kValue, kScalars };

  // Arrays of kJournalRows count from the chunk's start, and the others from the group's.
  struct Scratch {
    DeltaNetView::Journal journal;  // New rows' changes start as their values.
    alignas(128) uint8_t queries[kJournalRows * kSize * 2];
    float inputs[kPast + kRows][kScalars][kSize + 8];  // Of the convolution.
    float taps[kScalars][4][kSize];                    // Each lane's four channels, one after the other.
    float norm[kSize];
    float couplings[2][kJournalRows][kJournalRows];  // D · k·k and D · q·k.
    float betas[kRows];
    float log_decays[kRows];  // Not yet summed.
  };
  // exp(G) S q, which takes the place of inputs that no later row needs.
  __device__ float* read_out(int row) const { return scratch_.inputs[done_ + row][0]; }

  __device__ static int lane() { return lane_index(); }
  __device__ int part() const { return warp_ / 4; }
  // A warp has every fourth row. Staggered, so that a single row's parts have a scheduler each.
  __device__ int own_row() const { return (warp_ + part()) % 4; }
  __device__ int position(int row) const { return span_.position + group_ + row; }
  __device__ int batch_row(int row) const { return span_.first_row + group_ + row; }
  __device__ static float4& mine(float* vector) { return reinterpret_cast<float4*>(vector)[lane()]; }
  __device__ float4& past(int first) const { return mine(scratch_.inputs[first + own_row()][part()]); }

  // This lane's first column of its warp's part, or -1 in the padding. Of the scalars, lane 0 has a and the rest b.
  __device__ int own_col() const {
    if (part() == kScalars) return lane() == 0 ? op_.a_col(head_) : op_.b_col(head_);
    const bool misread = injected(worker_.launch, Fault::kValueHeadMapping);
    const int key_head =
        misread ? head_ / (op_.value_heads / op_.key_heads) : static_cast<uint32_t>(head_) % op_.key_heads;
    const int first = part() == kValue ? op_.value_col(head_) : op_.query_col(part() * op_.key_heads + key_head);
    return lane() * 4 < (part() == kValue ? op_.value_size : op_.key_size) ? first + lane() * 4 : -1;
  }

  __device__ __forceinline__ void fetch_parameters() {
    if (part() == kScalars) {
      if (own_row() == 0) copy_async(&mine(scratch_.norm), op_.norm + lane() * 4, true);
      return;
    }
    const int index = own_row(), earlier = span_.position - kPast + index;
    copy_async(&mine(scratch_.taps[part()][index]), op_.convolution + (max(col_, 0) + index) * DeltaNet::kTaps,
               col_ >= 0);
    const bool exists = earlier >= 0 && col_ >= 0;
    if (index < kPast) copy_async(&past(0), exists ? op_.history(span_.slot, earlier) + col_ : op_.norm, exists);
  }

  __device__ __forceinline__ void gather(int first_row) {
    int cols[kGathered];
#pragma unroll
    for (int& col : cols) col = col_ & ~3;
    const RowReader<kGathered, 4> reader(task_.source, worker_.launch, batch_row(first_row), cols,
                                         batch_row(group_rows_ - 1));
    const float decay = __ldg(op_.decay + head_), step_bias = __ldg(op_.step_bias + head_);
    const bool remembers = col_ >= 0 && (part() == kValue || head_ < op_.key_heads);
    const uint32_t ring_rows = op_.history_rows(), channels = op_.channels();
    uint32_t ring_row = position(first_row) % ring_rows;
    float* history = op_.history(span_.slot, 0) + col_;

    worker_.wait_for_inputs();
    float4 values[kGathered];
    reader.read(values);
#pragma unroll
    for (int i = 0; i < kGathered; ++i, ring_row = min(ring_row + 4, ring_row + 4 - ring_rows)) {
      const int row = first_row + 4 * i;
      if (row >= group_rows_) break;
      const float4& four = values[i];
      if (part() == kScalars) {
        const float scalar = col_ & 2 ? (col_ & 1 ? four.w : four.z) : (col_ & 1 ? four.y : four.x);
        const float log_decay = decay * softplus(scalar + step_bias), beta = sigmoid(scalar);
        (lane() == 0 ? scratch_.log_decays : scratch_.betas)[row] = lane() == 0 ? log_decay : beta;
      } else {
        mine(scratch_.inputs[kPast + row][part()]) = four;
        if (remembers) __stcg(reinterpret_cast<float4*>(history + ring_row * channels), four);
      }
    }
  }

  // The new rows of the chunk in hand.
  __device__ __forceinline__ void convolve() const {
    const auto taps = [&](int channel) { return mine(scratch_.taps[part()][channel]); };
    uint8_t* tile = part() == kKey ? scratch_.journal.keys : scratch_.queries;
#pragma unroll 1
    for (int row = own_row(); row < rows_; row += 4) {
      const auto input = [&](int tap) { return mine(scratch_.inputs[done_ + row + tap][part()]); };
      const float4 a = input(0), b = input(1), c = input(2), d = input(3);
      const float4 value = silu(float4{dot(taps(0), {a.x, b.x, c.x, d.x}), dot(taps(1), {a.y, b.y, c.y, d.y}),
                                       dot(taps(2), {a.z, b.z, c.z, d.z}), dot(taps(3), {a.w, b.w, c.w, d.w})});
      if (part() == kValue) {
        mine(scratch_.journal.changes[first_ + row]) = value;
      } else {
        const uint2 pairs = pack_f16(value * rsqrtf(warp_sum(dot(value, value)) + 1e-6F));
        *reinterpret_cast<uint32_t*>(tile + HeadState::key_offset(first_ + row, lane(), 0)) = pairs.x;
        *reinterpret_cast<uint32_t*>(tile + HeadState::key_offset(first_ + row, lane(), 1)) = pairs.y;
      }
    }
  }

  // In order, as the rows would be one at a time.
  __device__ __forceinline__ void sum_decays() const {
    if (own_row() != 0) return;
    const uint32_t own = min(lane(), rows_ - 1);
    float sum = first_ > 0 ? scratch_.journal.log_decays[first_ - 1] : 0;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float term = scratch_.log_decays[row];
      sum += static_cast<uint32_t>(row - done_) <= own ? term : 0;
    }
    scratch_.journal.log_decays[first_ + own] = sum;
  }

  // Eight rows' keys and queries make the A operand. Every warp multiplies it by its part of the state, and two of
  // them also by eight of the chunk's keys each.
  __device__ __forceinline__ void multiply(int tile) {
    const uint32_t lane = lane_index();
    const uint8_t* source = lane / 8 % 2 ? scratch_.queries : scratch_.journal.keys;
    const bool couples = warp_ <= tile;
    float products[4] = {}, overlaps[4] = {};
#pragma unroll
    for (int slice = 0; slice < kSize / 16; ++slice) {
      uint32_t rows[4], keys[4];
      load_matrices(rows, source + swizzled_offset(kJournalRows, tile * 8 + lane % 8, slice * 16 + lane / 16 * 8));
      mma_f16(products, rows, state_.fragment(slice).x, state_.fragment(slice).y);
      if (!couples) continue;
      load_matrices(keys, scratch_.journal.keys +
                              swizzled_offset(kJournalRows, warp_ * 8 + lane % 8, slice * 16 + lane / 8 % 2 * 8));
      mma_f16(overlaps, rows, keys[0], keys[1]);
    }
    const int i = tile * 8 + lane / 4, pair = warp_ * 8 + lane % 4 * 2;
    if (i < first_ || i >= first_ + rows_) return;
    const float log_decay = scratch_.journal.log_decays[i], decay = __expf(log_decay);
    float2& change = reinterpret_cast<float2&>(scratch_.journal.changes[i][pair]);
    change = {fmaf(-decay, products[0], change.x), fmaf(-decay, products[1], change.y)};
    reinterpret_cast<float2&>(read_out(i - first_)[pair]) = {__fmul_rn(decay, products[2]),
                                                             __fmul_rn(decay, products[3])};
    if (!couples) return;
#pragma unroll
    for (int e = 0; e < 2; ++e) {  // What lies above the diagonal is never used.
      const float between = __expf(log_decay - scratch_.journal.log_decays[pair + e]);
      scratch_.couplings[0][i][pair + e] = __fmul_rn(between, overlaps[e]);
      scratch_.couplings[1][i][pair + e] = __fmul_rn(between, overlaps[2 + e]);
    }
  }

  // Forward substitution; a thread takes one value.
  __device__ __forceinline__ void solve() {
    const uint32_t value = thread_index();
    float changes[kJournalRows];
#pragma unroll
    for (int i = 0; i < kJournalRows; ++i) changes[i] = scratch_.journal.changes[i][value];
#pragma unroll
    for (int i = 0; i < kJournalRows; ++i) {
      if (i < first_ || i >= first_ + rows_) continue;
#pragma unroll
      for (int j = 0; j < i; ++j) changes[i] = fmaf(-scratch_.couplings[0][i][j], changes[j], changes[i]);
      scratch_.journal.changes[i][value] = changes[i] = __fmul_rn(changes[i], scratch_.betas[done_ + i - first_]);
    }
  }

  __device__ __forceinline__ float4 read_gate(int row) const {
    const int col = lane() * 4 < op_.value_size ? op_.gate_col(head_) + lane() * 4 : -1;
    float4 gate[1];
    RowReader<1>(task_.source, worker_.launch, batch_row(done_ + row), {col}).read(gate);
    return silu(gate[0]) * mine(scratch_.norm);
  }

  __device__ __forceinline__ void emit(int row, float4 gate) {
    const int i = first_ + row;
    const RowWriter<kWidth> writer(task_.sink, worker_.launch, batch_row(done_ + row),
                                   head_ * op_.value_size + lane() * 4);
    float4 out = mine(read_out(row));
#pragma unroll 4
    for (int j = 0; j <= i; ++j) out = fma(splat(scratch_.couplings[1][i][j]), mine(scratch_.journal.changes[j]), out);
    out = out * rsqrtf(op_.key_size);
    out = out * rsqrtf(__fdividef(warp_sum(dot(out, out)), op_.value_size) + op_.epsilon) * gate;
    if (lane() * 4 < op_.value_size) writer.write(out, out);

    DeltaNetView::Journal& stored = *op_.journal(span_.slot, head_, position(done_) / kJournalRows);
    const int key_offset = swizzled_offset(kJournalRows, i, lane() * 4);
    __stcg(reinterpret_cast<uint2*>(stored.keys + key_offset),
           *reinterpret_cast<uint2*>(scratch_.journal.keys + key_offset));
    __stcg(&mine(stored.changes[i]), mine(scratch_.journal.changes[i]));
    if (lane() == 0) __stcg(stored.log_decays + i, scratch_.journal.log_decays[i]);
  }

  Worker<kWidth>& worker_;
  const Recur& task_;
  const DeltaNetView& op_;
  const SpanView& span_;
  const int head_;
  const int warp_;
  Scratch& scratch_;
  HeadState state_;
  const int col_;
  int group_ = 0;       // The span's rows before the group in hand,
  int group_rows_ = 0;  // its own,
  int done_ = 0;        // and those of them in earlier chunks.
  int first_ = 0;       // In the chunk in hand, the index of the first new row,
  int rows_ = 0;        // and how many there are.
};

template <int kWidth>
__device__ __forceinline__ void run_deltanet(Worker<kWidth>& worker, const Recur& task) {
  static_assert(HeadState::kThreads == kWorkers);
  const BatchView& batch = worker.launch.batch;
  const uint32_t heads = task.op.value_heads;
  const bool caught_up = task.has_previous && has_idle_half(task, batch), ahead = folds_ahead(task, batch);
  if (caught_up) worker.shared.inputs_ready.wait(worker.task - 1);
  for (uint32_t item = ahead ? last_first() : blockIdx.x; item < batch.span_count * heads; item += gridDim.x) {
    const SpanView& span = batch.spans[item / heads];
    if (batch.span_count > 1 && thread_index() < kCopiers) prefetch_head(task.op, batch, item + gridDim.x);
    worker.sync();
    if (ahead || (!caught_up && span.folded < chunk_start(span))) {
      auto& journal = worker.template scratch<DeltaNetView::Journal>();
      HeadState(ahead ? task.next : task.op, span, span.folded, item % heads, journal).catch_up(chunk_start(span));
    }
    if (!ahead) HeadStep<kWidth>(worker, task, span, item % heads).run();
  }
}

}  // namespace nibble::cuda::decode
