// From a worker's sums to the operator's output.
#pragma once

#include "backends/cuda/prompt/jobs.cuh"
#include "backends/cuda/ptx/store.cuh"

namespace nibble::cuda::product {

// Calls put(place, outputs, exists) for each of the worker's tokens in a chunk.
__device__ __forceinline__ void for_each_token(const Product& product, const float (&y)[kChunkSums], int token, int col,
                                               auto put) {
  uint8_t* first = product.out.at(token, col);
  const int pitch = product.out.stride * product.out.element_bytes(), tokens = product.rows - token;
#pragma unroll
  for (int i = 0; i < kChunkSums / 2; ++i) {
    const int offset = i / 2 * 8 + i % 2, index = i / 2 * 4 + i % 2;
    put(first + int64_t{offset} * pitch, float2{y[index], y[index + 2]}, offset < tokens);
  }
}

// `y` is ordered as a chunk's sums are. `cols` is how many outputs exist from `col` on.
__device__ __forceinline__ void store(const Product& product, const float (&y)[kChunkSums], int token, int col,
                                      int cols) {
  const bool narrow = product.out.narrow, adds = product.epilogue == Linear::Epilogue::kAdd;
  if (cols < 2 || col % 2 != 0) {
#pragma unroll 1
    for (int r = 0; r < min(cols, 2); ++r) {
      for_each_token(product, y, token, col + r, [&](void* place, float2 pair, bool exists) {
        const float value = r ? pair.y : pair.x;
        if (exists && narrow) *static_cast<__nv_bfloat16*>(place) = __float2bfloat16_rn(value);
        if (exists && !narrow) *static_cast<float*>(place) = adds ? *static_cast<float*>(place) + value : value;
      });
    }
  } else if (narrow) {
    for_each_token(product, y, token, col,
                   [](void* place, float2 pair, bool exists) { store_if(exists, place, pack_bf16(pair.x, pair.y)); });
  } else if (adds) {  // Each element gets one addition, so their order cannot matter.
    for_each_token(product, y, token, col, [](void* place, float2 pair, bool exists) { add_if(exists, place, pair); });
  } else {
    for_each_token(product, y, token, col,
                   [](void* place, float2 pair, bool exists) { store_if(exists, place, pair); });
  }
}

// The hardware's tanh takes half as long, and its 11 bits are ample beside int8's.
template <Arithmetic kArithmetic>
__device__ __forceinline__ float fast_silu(float x) {
  if constexpr (kArithmetic == Arithmetic::kBf16) return silu(x);
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x * 0.5F));
  return fmaf(x * 0.5F, tanh, x * 0.5F);
}

// Gate's warpgroup hands a chunk's activations to up's, which multiplies and stores while it makes the next.
template <Arithmetic kArithmetic>
__device__ __forceinline__ void send_gates(const float (&y)[kChunkSums], Shared& shared) {
  float4 gates[kChunkSums / 4];
#pragma unroll
  for (int i = 0; i < kChunkSums; i += 4) {
    const auto activate = fast_silu<kArithmetic>;
    gates[i / 4] = {activate(y[i]), activate(y[i + 1]), activate(y[i + 2]), activate(y[i + 3])};
  }
  sync_threads(kGatesFree, kWorkers);
#pragma unroll
  for (int i = 0; i < kChunkSums / 4; ++i) shared.gates[i][threadIdx.x] = gates[i];
  arrive_at(kGatesFull, kWorkers);
}

__device__ __forceinline__ void apply_gates(float (&y)[kChunkSums], const Shared& shared) {
  sync_threads(kGatesFull, kWorkers);
#pragma unroll
  for (int i = 0; i < kChunkSums; i += 4) {
    const float4 gates = shared.gates[i / 4][threadIdx.x - kGroupThreads];
    y[i] *= gates.x, y[i + 1] *= gates.y, y[i + 2] *= gates.z, y[i + 3] *= gates.w;
  }
}

// What turns the sums of a worker's two rows, from `row` on, into outputs.
class RowFactors {
 public:
  __device__ __forceinline__ RowFactors(const Product::Segment& segment, int row, float2 steps) {
    const PackedMatrix& matrix = segment.matrix;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      scales_[r] = (r ? steps.y : steps.x) * matrix.scale * (matrix.row_scales ? matrix.row_scales[row + r] : 1);
      biases_[r] = segment.bias && row + r < matrix.rows ? segment.bias[row + r] : 0;
    }
  }

  __device__ __forceinline__ void apply(float (&y)[kChunkSums]) const {
#pragma unroll
    for (int i = 0; i < kChunkSums; ++i) y[i] = fmaf(y[i], scales_[i / 2 % 2], biases_[i / 2 % 2]);
  }

 private:
  float scales_[2];
  float biases_[2];
};

// `read(chunk, y)` gives a chunk's sums as floats, which still lack the factors `steps` and the matrix's own scales.
template <Arithmetic kArithmetic>
__device__ __forceinline__ void finish(const Product& product, const Job& job, const Strip& strip, float2 steps,
                                       Shared& shared, auto read) {
  const PackedMatrix& matrix = strip.segment->matrix;
  const int row = strip.worker_row(), col = strip.segment->first_col + row, cols = matrix.rows - row;
  const RowFactors factors(*strip.segment, row, steps);
#pragma unroll
  for (int chunk = 0; chunk < max_tile_chunks(kArithmetic); ++chunk) {
    if (chunk == job.chunks) break;
    const int token = (job.first_chunk + chunk) * kChunkTokens + lane_index() % 4 * 2;
    float y[kChunkSums];
    read(chunk, y);
    factors.apply(y);
    if (product.epilogue == Linear::Epilogue::kSwiGlu) {
      if (threadIdx.x < kGroupThreads) {
        send_gates<kArithmetic>(y, shared);
        continue;
      }
      if (chunk == 0) arrive_at(kGatesFree, kWorkers);
      apply_gates(y, shared);
      if (chunk + 1 < job.chunks) arrive_at(kGatesFree, kWorkers);
    }
    store(product, y, token, col, cols);
  }
}

}  // namespace nibble::cuda::product
