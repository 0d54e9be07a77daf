// DeltaNet for prompt rows, in chunks of 64 positions that start at multiples of 64.
//
// Take a chunk's queries, keys and values as the rows of Q, K and V. Let G be the running sum of its log decays, and
// D[i][j] = exp(G[i] − G[j]) for j ≤ i. From the state S before the chunk:
//
//   solver = (I + diag(β) · strictly lower(D ⊙ K Kᵀ))⁻¹ · diag(β)        mixer = D ⊙ Q Kᵀ
//   U = solver · (V − diag(exp G) · K Sᵀ)
//   O = diag(exp G) · Q Sᵀ + mixer · U
//   S ← exp(G[63]) · S + Uᵀ · diag(D[63]) · K
//
// Two kernels prepare all that does not depend on S, for every chunk at once. A third walks each head through its
// chunks with S in registers. Positions outside the span have β = 0 and no decay, so they change nothing.
#include "backends/cuda/launch.cuh"
#include "backends/cuda/prompt/fragments.cuh"
#include "backends/cuda/prompt/mixers.h"

namespace nibble::cuda {
namespace {

constexpr int kChunk = kTileRows;
constexpr int kSize = DeltaNetView::kSize;
constexpr int kEarlier = DeltaNet::kTaps - 1;  // Inputs that the convolution needs before a position.

// What the last kernel takes from the others: for each chunk, these for every key head and every value head.
struct KeyChunk {
  HalfTile<kSize> queries;
  HalfTile<kSize> keys;
};
struct ValueChunk {
  HalfTile<kSize> values;
  HalfTile<kChunk> solver;
  HalfTile<kChunk> mixer;
  float from_start[kChunk];  // exp G.
  float to_end[kChunk];      // D[63].
};

NIBBLE_HOST_DEVICE int chunks_of(const SpanView& span) { return ceil_div(span.position % kChunk + span.rows, kChunk); }
__device__ int chunk_start(const SpanView& span, int chunk) { return (span.position / kChunk + chunk) * kChunk; }

struct Place {
  SpanView span;
  int start;  // The chunk's first position.
};

struct Job {
  DeltaNetView op;
  BatchView batch;
  MixerCall call;
  int chunks;  // Numbered by span, then by position.

  __device__ Place locate(int chunk) const {
    int index = 0;
    for (; chunk >= chunks_of(batch.spans[index]); ++index) chunk -= chunks_of(batch.spans[index]);
    return {batch.spans[index], chunk_start(batch.spans[index], chunk)};
  }
  __device__ KeyChunk& key_chunk(int chunk, int head) const {
    return static_cast<KeyChunk*>(call.scratch)[chunk * op.key_heads + head];
  }
  __device__ ValueChunk& value_chunk(int chunk, int head) const {
    return reinterpret_cast<ValueChunk*>(&key_chunk(chunks, 0))[chunk * op.value_heads + head];
  }
  __device__ const Bfloat16* input(const SpanView& span, int position) const {
    return call.in + int64_t{span.first_row + position - span.position} * call.in_stride;
  }
};

__device__ bool holds(const SpanView& span, int position) {
  return static_cast<unsigned>(position - span.position) < span.rows;
}
__device__ uint2 load_bf16(const Bfloat16* four) { return *reinterpret_cast<const uint2*>(four); }
__device__ float2 column_pair(const float* row, int pair) {
  return *reinterpret_cast<const float2*>(row + fragment_col(pair));
}

// The first kernel: the convolution, silu and L2 norm of one query, key or value head of a chunk. A warp takes eight
// positions, four channels to a lane.
constexpr int kWarpRows = 8;
constexpr int kRowWarps = kChunk / kWarpRows;

// The inputs at kEarlier + kWarpRows positions from `first` on: the span's own, the history before them, or zero.
__device__ __forceinline__ void load_inputs(const Job& job, const SpanView& span, int first, int channel,
                                            uint2 (&inputs)[kEarlier + kWarpRows]) {
  const Bfloat16* in = job.input(span, first) + channel;
#pragma unroll
  for (int i = 0; i < kEarlier + kWarpRows; ++i, in += job.call.in_stride) {
    inputs[i] = holds(span, first + i) ? load_bf16(in) : uint2{};
  }
  if (first >= span.position) return;
#pragma unroll
  for (int back = 1; back <= kEarlier; ++back) {
    const int position = span.position - back;
    const uint2 earlier = position >= 0 ? pack_bf16(load4(job.op.history(span.slot, position) + channel)) : uint2{};
#pragma unroll
    for (int i = 0; i < kEarlier + kWarpRows; ++i) {
      if (first + i == position) inputs[i] = earlier;
    }
  }
}

__global__ void __launch_bounds__(kRowWarps * 32, 4) convolve_chunks(const __grid_constant__ Job job) {
  const DeltaNetView& op = job.op;
  const auto [span, start] = job.locate(blockIdx.y);
  const int head = blockIdx.x, value_head = head - 2 * op.key_heads, col = 4 * lane_index();
  const bool is_value = value_head >= 0, active = col < (is_value ? op.value_size : op.key_size);
  const int channel = (is_value ? op.value_col(value_head) : op.query_col(head)) + (active ? col : 0);
  HalfTile<kSize>& tile = is_value              ? job.value_chunk(blockIdx.y, value_head).values
                          : head < op.key_heads ? job.key_chunk(blockIdx.y, head).queries
                                                : job.key_chunk(blockIdx.y, head - op.key_heads).keys;
  const auto taps_of = [&](int offset) {
    return active ? load4(op.convolution + (channel + offset) * DeltaNet::kTaps) : splat(0);
  };
  const float4 x = taps_of(0), y = taps_of(1), z = taps_of(2), w = taps_of(3);
  const float4 taps[] = {{x.x, y.x, z.x, w.x}, {x.y, y.y, z.y, w.y}, {x.z, y.z, z.z, w.z}, {x.w, y.w, z.w, w.w}};
  follow_previous_kernel();

  const int first_row = warp_index() * kWarpRows;
  uint2 inputs[kEarlier + kWarpRows];
  load_inputs(job, span, start + first_row - kEarlier, channel, inputs);
  float4 rows[kWarpRows];
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    float4 sum = unpack_bf16(inputs[i]) * taps[0];
#pragma unroll
    for (int tap = 1; tap < DeltaNet::kTaps; ++tap) sum = fma(unpack_bf16(inputs[i + tap]), taps[tap], sum);
    rows[i] = silu(sum);
  }
  if (!is_value) {
#pragma unroll
    for (float4& row : rows) row = row * rsqrtf(warp_sum(dot(row, row)) + 1e-6F);
  }
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) tile.at<uint2>(first_row + i, col) = pack_f16(rows[i]);
}

// The second kernel: a warpgroup works out the gates, the mixer and the solver of one value head of a chunk.
class Solver {
 public:
  struct Shared {
    union {
      KeyChunk inputs;
      struct {
        HalfTile<kChunk> mixer;
        HalfTile<kChunk> coupling;  // I less the matrix to invert.
        HalfTile<kChunk> inverses[2];
      } square;
    };
    float log_decay[kChunk];  // G, to base 2.
    float beta[kChunk];
    Barrier full;
  };

  __device__ Solver(const Job& job, Shared& shared)
      : job_(job), op_(job.op), shared_(shared), head_(blockIdx.x), out_(job.value_chunk(blockIdx.y, head_)) {}

  __device__ __forceinline__ void run() {
    // The gates need nothing from the first kernel, and go where it writes nothing.
    if (warp_index() == 0) compute_gates();
    if (threadIdx.x == 32) {
      shared_.full.init(1);
      fence_async_shared();
    }
    follow_previous_kernel();
    if constexpr (!kHopper) __syncwarp();
    if (threadIdx.x - 32 < kCopiers) {
      fetch(shared_.full,
            Transfer{&shared_.inputs, &job_.key_chunk(blockIdx.y, head_ % op_.key_heads), sizeof(KeyChunk)});
    }
    __syncthreads();
    shared_.full.wait(0);
    Sums<kChunk> inverse;
    compute_mixer_and_coupling(inverse);
    invert(inverse);
    Halves<kChunk> solver;
    solver.pack(inverse, [&](float2 pair, int index) { return pair * column_pair(shared_.beta, index); });
    solver.store(shared_.square.inverses[0]);
    copy_own_rows(shared_.square.inverses[0], out_.solver);
    copy_own_rows(shared_.square.mixer, out_.mixer);
  }

 private:
  // A lane takes two positions.
  __device__ void compute_gates() {
    const auto [span, start] = job_.locate(blockIdx.y);
    float steps[2] = {};
    const int first = 2 * lane_index();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float beta = 0;
      if (const int position = start + first + i; holds(span, position)) {
        const Bfloat16* in = job_.input(span, position);
        steps[i] = op_.decay[head_] * kLog2E * softplus(in[op_.a_col(head_)].value() + op_.step_bias[head_]);
        steps[i] = fmaxf(steps[i], -64);  // As good as zero; a larger step would cost the sums their precision.
        beta = sigmoid(in[op_.b_col(head_)].value());
      }
      shared_.beta[first + i] = beta;
    }
    float sum = steps[0] + steps[1];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane_index() >= distance) sum += earlier;
    }
    const float whole = __shfl_sync(kAllLanes, sum, 31), before = __shfl_up_sync(kAllLanes, sum, 1);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float log_decay = i ? sum : (lane_index() > 0 ? before : 0) + steps[0];  // No later row rounds it.
      shared_.log_decay[first + i] = log_decay;
      out_.from_start[first + i] = fast_exp2(log_decay);
      out_.to_end[first + i] = fast_exp2(whole - log_decay);
    }
  }

  // Leaves both in shared memory, and the coupling in `coupling` too.
  __device__ __forceinline__ void compute_mixer_and_coupling(Sums<kChunk>& coupling) {
    Sums<kChunk> mixer;
    begin_products(mixer, coupling);
    multiply_transposed(mixer, Keep::Zero, shared_.inputs.queries, shared_.inputs.keys);
    multiply_transposed(coupling, Keep::Zero, shared_.inputs.keys, shared_.inputs.keys);
    end_products();
    await_products(mixer, coupling);
#pragma unroll
    for (int index = 0; index < kChunk / 4; ++index) {
      const int row = fragment_row(index), col = fragment_col(index);
      const float own = shared_.log_decay[row];
      const float2 others = column_pair(shared_.log_decay, index);
      const float2 decay = {col <= row ? fast_exp2(own - others.x) : 0, col < row ? fast_exp2(own - others.y) : 0};
      mixer.set_pair(index, mixer.pair(index) * decay);
      const float2 strict = {col == row ? 0 : decay.x, col + 1 == row ? 0 : decay.y};
      coupling.set_pair(index, coupling.pair(index) * strict * -shared_.beta[row]);
    }
    __syncthreads();  // The squares take the place of the inputs.
    Halves<kChunk> halves;
    halves.pack(coupling);
    halves.store(shared_.square.coupling);
    halves.pack(mixer);
    halves.store(shared_.square.mixer);
  }

  // Replaces the coupling C with (I − C)⁻¹. If T holds the inverses of the diagonal blocks of some size, adding the
  // blocks of T C T that join two of them gives those of twice the size. Unlike a power series, this never forms a
  // large intermediate, however alike the keys are.
  __device__ __forceinline__ void invert(Sums<kChunk>& inverse) {
    inverse.update([](float2 pair, int index) {
      const int below = fragment_row(index) - fragment_col(index);
      return below == 0 ? float2{1, 0} : below == 1 ? float2{pair.x, 1} : float2{0, 0};
    });
#pragma unroll 1
    for (int level = 1; 1 << level < kChunk; ++level) {
      HalfTile<kChunk>& tile = shared_.square.inverses[level % 2];
      Halves<kChunk> halves;
      halves.pack(inverse);
      halves.store(tile);
      fence_async_shared();
      __syncthreads();
      Sums<kChunk> joins;
      begin_products(joins);
      multiply(joins, Keep::Zero, halves, shared_.square.coupling);
      end_products();
      await_products(joins);
      halves.pack(joins);
#pragma unroll
      for (int index = 0; index < kChunk / 4; ++index) {
        if ((fragment_row(index) ^ fragment_col(index)) >> level != 1) halves.word(index) = 0;
      }
      begin_products(inverse);
      multiply(inverse, Keep::One, halves, tile);
      end_products();
      await_products(inverse);
    }
  }

  // The 16 rows that this warp has just stored.
  __device__ static void copy_own_rows(HalfTile<kChunk>& from, HalfTile<kChunk>& to) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const int row = first_row_of_warp() + i + lane_index() / 8, col = lane_index() % 8 * 8;
      to.at<uint4>(row, col) = from.at<uint4>(row, col);
    }
  }

  const Job& job_;
  const DeltaNetView& op_;
  Shared& shared_;
  int head_;
  ValueChunk& out_;
};

__global__ void __launch_bounds__(kWarpgroup, 4) solve_chunks(const __grid_constant__ Job job) {
  Solver(job, dynamic_shared<Solver::Shared>()).run();
}

// The third kernel: a block for each span and value head. Two warpgroups hold 64 rows of the state each, and work on
// the transposes of U and O, whose rows are then their own. The others finish the outputs and fetch the chunks.
class Walker {
 public:
  // On Hopper, one is loading, one in the products and one being finished.
  static constexpr int kStages = kHopper ? 3 : 1;
  static constexpr int kWarps = 8;  // That hold the state.
  // Where the roles cannot trade registers, more threads would leave each too few.
  static constexpr int kFinishingWarps = kHopper ? 8 : 4;
  static constexpr int kThreads = (kWarps + kFinishingWarps) * 32;

  struct Shared {
    KeyChunk keys[kStages];
    ValueChunk values[kStages];  // O takes the place of V.
    Barrier full[kStages];
    Barrier done[kStages];
  };

  __device__ Walker(const Job& job, Shared& shared)
      : job_(job), op_(job.op), shared_(shared), span_(job.batch.spans[blockIdx.y]), head_(blockIdx.x) {}

  __device__ void init_barriers() {
    for (Barrier& barrier : shared_.full) barrier.init(1);
    for (Barrier& barrier : shared_.done) barrier.init(kWarps);
    fence_async_shared();
  }

  __device__ __forceinline__ void advance_state(int half) {
    float* stored = op_.state(span_.slot, head_) + half * kTileRows * kSize;
    const auto place = [&](int pair) {
      return reinterpret_cast<float2*>(stored + fragment_row(pair) * kSize + fragment_col(pair));
    };
    Sums<kSize> state;
    state.clear();
    if (span_.position > 0) state.update([&](float2, int pair) { return *place(pair); });
    for (int chunk = 0; chunk < chunks_of(span_); ++chunk) {
      ValueChunk& stage = shared_.values[chunk % kStages];
      shared_.full[chunk % kStages].wait(chunk / kStages);
      advance(state, shared_.keys[chunk % kStages], stage, reinterpret_cast<HalfTile<kTileRows>*>(&stage.values)[half]);
      shared_.done[chunk % kStages].arrive_for_warp();
    }
#pragma unroll
    for (int pair = 0; pair < kSize / 4; ++pair) *place(pair) = state.pair(pair);
  }

  // The gated norm. A warp takes several positions, four values to a lane.
  __device__ __forceinline__ void finish_outputs(int warp) {
    constexpr int kRows = kChunk / kFinishingWarps, kRowLanes = 32 / kRows;
    const bool fetches = warp == 0 && lane_index() < kCopiers;
    int first_chunk = 0;
    for (int index = 0; index < blockIdx.y; ++index) first_chunk += chunks_of(job_.batch.spans[index]);
    follow_previous_kernel();
#pragma unroll 1
    for (int chunk = 0; chunk < kStages && fetches; ++chunk) fetch_chunk(first_chunk, chunk);
    save_history(kFinishingWarps - 1 - warp);

    const int col = 4 * lane_index();
    const bool active = col < op_.value_size;
    const float4 weight = active ? load4(op_.norm + col) : splat(0);
    // The outputs still lack their factor 1 / sqrt(key_size), which under the norm only changes epsilon.
    const float epsilon = op_.epsilon * op_.key_size, mean = 1.F / op_.value_size;
    for (int chunk = 0; chunk < chunks_of(span_); ++chunk) {
      const int first = chunk_start(span_, chunk) + warp * kRows;
      const Bfloat16* in = job_.input(span_, first) + op_.gate_col(head_) + col;
      Bfloat16* out = job_.call.out + int64_t{span_.first_row + first - span_.position} * job_.call.out_stride +
                      head_ * op_.value_size + col;
      if (const int later = first + kChunk + lane_index() / kRowLanes; holds(span_, later)) {
        prefetch(job_.input(span_, later) + op_.gate_col(head_) +
                 lane_index() % kRowLanes * op_.value_size / kRowLanes);
      }
      uint2 gates[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i, in += job_.call.in_stride) {
        gates[i] = active && holds(span_, first + i) ? load_bf16(in) : uint2{};
      }
      ValueChunk& stage = shared_.values[chunk % kStages];
      shared_.done[chunk % kStages].wait(chunk / kStages);
      uint2 outputs[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) outputs[i] = stage.values.at<uint2>(warp * kRows + i, col);
      sync_threads(1, kFinishingWarps * 32);
      if (fetches) fetch_chunk(first_chunk, chunk + kStages);
#pragma unroll
      for (int i = 0; i < kRows; ++i, out += job_.call.out_stride) {
        const float4 value = unpack_f16(outputs[i]);
        const float factor = rsqrtf(fmaf(warp_sum(dot(value, value)), mean, epsilon));
        store_if(active && holds(span_, first + i), out,
                 pack_bf16(value * factor * weight * silu(unpack_bf16(gates[i]))));
      }
    }
  }

 private:
  __device__ __forceinline__ static void advance(Sums<kSize>& state, const KeyChunk& in, const ValueChunk& chunk,
                                                 HalfTile<kTileRows>& values) {
    Sums<kChunk> recalled, outputs;
    Halves<kSize> rounded_state;
    rounded_state.pack(state);
    begin_products(recalled, outputs);
    multiply_transposed(recalled, Keep::Zero, rounded_state, in.keys);
    multiply_transposed(outputs, Keep::Zero, rounded_state, in.queries);
    end_products();
    const float decay = chunk.from_start[kChunk - 1];
    state.update([&](float2 pair, int) { return pair * decay; });
    await_products(recalled, outputs);

    Halves<kChunk> errors;
    errors.load_transposed(values);
    errors.pack(recalled, [&](float2 pair, int index) {
      const float2 value = unpack_f16(errors.word(index)), kept = column_pair(chunk.from_start, index);
      return float2{fmaf(-kept.x, pair.x, value.x), fmaf(-kept.y, pair.y, value.y)};
    });
    Sums<kChunk> updates;
    begin_products(updates);
    multiply_transposed(updates, Keep::Zero, errors, chunk.solver);
    end_products();
    outputs.update([&](float2 pair, int index) { return pair * column_pair(chunk.from_start, index); });

    await_products(updates);
    Halves<kChunk> fresh, decayed;
    fresh.pack(updates);
    decayed.pack(updates, [&](float2 pair, int index) { return pair * column_pair(chunk.to_end, index); });
    begin_products(outputs, state);
    multiply_transposed(outputs, Keep::One, fresh, chunk.mixer);
    end_products();
    multiply(state, Keep::One, decayed, in.keys);
    end_products();
    await_products<1>(outputs);
    Halves<kChunk> rounded_outputs;
    rounded_outputs.pack(outputs);
    rounded_outputs.store_transposed(values);
    await_products(state);
    fence_async_shared();
  }

  __device__ void fetch_chunk(int first_chunk, int chunk) {
    if (chunk >= chunks_of(span_)) return;
    const int stage = chunk % kStages, index = first_chunk + chunk;
    fetch(shared_.full[stage],
          Transfer{&shared_.keys[stage], &job_.key_chunk(index, head_ % op_.key_heads), sizeof(KeyChunk)},
          Transfer{&shared_.values[stage], &job_.value_chunk(index, head_), sizeof(ValueChunk), Reuse::kNone});
    if (!kHopper && chunk + 1 < chunks_of(span_)) prefetch(&job_.value_chunk(index + 1, head_), sizeof(ValueChunk));
  }

  // The span's last inputs, for the next batch; the first kernel has by now read those before. A warp takes a head.
  __device__ void save_history(int warp) const {
    if (warp > (head_ < op_.key_heads ? 2 : 0) || 4 * lane_index() >= (warp ? op_.key_size : op_.value_size)) return;
    const int channel = 4 * lane_index() + (warp == 0   ? op_.value_col(head_)
                                            : warp == 1 ? op_.key_col(head_)
                                                        : op_.query_col(head_));
    const int end = span_.position + span_.rows;
    for (int position = max(end - kEarlier, span_.position); position < end; ++position) {
      store4(op_.history(span_.slot, position) + channel,
             unpack_bf16(load_bf16(job_.input(span_, position) + channel)));
    }
  }

  const Job& job_;
  const DeltaNetView& op_;
  Shared& shared_;
  const SpanView& span_;
  int head_;
};

__global__ void __launch_bounds__(Walker::kThreads, 1) walk_chunks(const __grid_constant__ Job job) {
  Walker walker(job, dynamic_shared<Walker::Shared>());
  if (threadIdx.x == 0) walker.init_barriers();
  __syncthreads();
  // The other two kernels leave the state alone, so its owners need not wait.
  if (const int warp = warp_index(); warp < Walker::kWarps) {
    grow_registers<192>();
    walker.advance_state(warp / 4);
  } else {
    shrink_registers<64>();
    walker.finish_outputs(warp - Walker::kWarps);
  }
}

// Scratch has room for this many chunks more than the batch's rows fill. Many short spans go in several rounds.
constexpr int kSpareChunks = 8;

}  // namespace

template <>
int64_t PromptMixer<kKernelSet, DeltaNetView>::scratch_bytes(const DeltaNetView& op, const Limits& limits) {
  const int chunks = ceil_div(limits.prompt_rows, kChunk) + std::min(kSpareChunks, 2 * limits.slots);
  return chunks * (op.key_heads * sizeof(KeyChunk) + op.value_heads * sizeof(ValueChunk));
}

template <>
void PromptMixer<kKernelSet, DeltaNetView>::run(const DeltaNetView& op, const BatchView& batch, const MixerCall& call) {
  static_assert(sizeof(Walker::Shared) <= kSharedLimit);
  const int room = ceil_div(batch.rows, kChunk) + kSpareChunks;
  for (int next = 0; next < batch.span_count;) {
    Job job{op, batch, call};
    int& spans = job.batch.span_count = 0;
    for (; next < batch.span_count && job.chunks + chunks_of(batch.spans[next]) <= room; ++next) {
      job.chunks += chunks_of(job.batch.spans[spans++] = batch.spans[next]);
    }
    launch_overlapped(convolve_chunks,
                      {dim3(2 * op.key_heads + op.value_heads, job.chunks), kRowWarps * 32, 0, call.stream}, job);
    launch_overlapped(solve_chunks, {dim3(op.value_heads, job.chunks), kWarpgroup, sizeof(Solver::Shared), call.stream},
                      job);
    launch_overlapped(walk_chunks, {dim3(op.value_heads, spans), Walker::kThreads, sizeof(Walker::Shared), call.stream},
                      job);
  }
}

}  // namespace nibble::cuda
