// From a worker's sums to the operator's output. Arrays of outputs are ordered as a chunk's sums are.
#pragma once

#include "backends/cuda/prompt/jobs.cuh"
#include "backends/cuda/ptx/store.cuh"

namespace nibble::cuda::product {

// Calls put(place, low, high, exists) for each of the worker's tokens, with the outputs of its two rows.
template <int kSums>
__device__ __forceinline__ void for_each_token(const Product& product, const float (&y)[kSums], int token, int col,
                                               auto put) {
  uint8_t* first = product.out.at(token, col);
  const int pitch = product.out.stride * product.out.element_bytes(), tokens = product.rows - token;
#pragma unroll
  for (int i = 0; i < kSums / 2; ++i) {
    const int offset = i / 2 * 8 + i % 2, index = i / 2 * 4 + i % 2;
    put(first + int64_t{offset} * pitch, y[index], y[index + 2], offset < tokens);
  }
}

// `cols` is how many outputs exist from `col` on.
template <int kSums>
__device__ __forceinline__ void store(const Product& product, const float (&y)[kSums], int token, int col, int cols) {
  const bool narrow = product.out.narrow, adds = product.epilogue == Linear::Epilogue::kAdd;
  if (cols < 2 || col % 2 != 0) {
#pragma unroll 1
    for (int r = 0; r < min(cols, 2); ++r) {
      for_each_token(product, y, token, col + r, [&](void* place, float low, float high, bool exists) {
        const float value = r ? high : low;
        if (exists && narrow) *static_cast<__nv_bfloat16*>(place) = __float2bfloat16_rn(value);
        if (exists && !narrow) *static_cast<float*>(place) = adds ? *static_cast<float*>(place) + value : value;
      });
    }
  } else if (narrow) {
    for_each_token(product, y, token, col, [](void* place, float low, float high, bool exists) {
      store_if(exists, place, pack_bf16(low, high));
    });
  } else if (adds) {  // Each element gets one addition, so their order cannot matter.
    for_each_token(product, y, token, col, [](void* place, float low, float high, bool exists) {
      add_if(exists, place, {low, high});
    });
  } else {
    for_each_token(product, y, token, col, [](void* place, float low, float high, bool exists) {
      store_if(exists, place, float2{low, high});
    });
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

  template <int kSums>
  __device__ __forceinline__ void apply(float (&y)[kSums]) const {
#pragma unroll
    for (int i = 0; i < kSums; ++i) y[i] = fmaf(y[i], scales_[i / 2 % 2], biases_[i / 2 % 2]);
  }

 private:
  float scales_[2];
  float biases_[2];
};

// Finishes one strip's sums, a few tokens at a time. Both warpgroups of the block must take the same tokens.
template <Arithmetic kArithmetic>
class Finisher {
 public:
  // `steps` is what the sums of the worker's two rows lack besides the matrix's own scales.
  __device__ __forceinline__ Finisher(const Product& product, const Strip& strip, float2 steps, Gates& gates)
      : product_(product),
        gates_(gates),
        col_(strip.segment->first_col + strip.worker_row()),
        cols_(strip.segment->matrix.rows - strip.worker_row()),
        factors_(*strip.segment, strip.worker_row(), steps) {
    if (gated() && threadIdx.x >= kGroupThreads) arrive_at(kGatesFree, kWorkers);
  }

  template <int kSums>
  __device__ __forceinline__ void finish(float (&y)[kSums], int first_token, bool last) const {
    factors_.apply(y);
    if (gated()) {
      if (threadIdx.x < kGroupThreads) return send_gates(y);
      apply_gates(y);
      if (!last) arrive_at(kGatesFree, kWorkers);
    }
    store(product_, y, first_token + lane_index() % 4 * 2, col_, cols_);
  }

 private:
  __device__ bool gated() const { return product_.epilogue == Linear::Epilogue::kSwiGlu; }

  // Gate's warpgroup hands its activations to up's, which multiplies and stores while it makes the next.
  template <int kSums>
  __device__ __forceinline__ void send_gates(const float (&y)[kSums]) const {
    float4 gates[kSums / 4];
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const auto activate = fast_silu<kArithmetic>;
      gates[i / 4] = {activate(y[i]), activate(y[i + 1]), activate(y[i + 2]), activate(y[i + 3])};
    }
    sync_threads(kGatesFree, kWorkers);
#pragma unroll
    for (int i = 0; i < kSums / 4; ++i) gates_[i][threadIdx.x] = gates[i];
    arrive_at(kGatesFull, kWorkers);
  }

  template <int kSums>
  __device__ __forceinline__ void apply_gates(float (&y)[kSums]) const {
    sync_threads(kGatesFull, kWorkers);
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float4 gates = gates_[i / 4][threadIdx.x - kGroupThreads];
      y[i] *= gates.x, y[i + 1] *= gates.y, y[i + 2] *= gates.z, y[i + 3] *= gates.w;
    }
  }

  const Product& product_;
  Gates& gates_;
  int col_;
  int cols_;
  RowFactors factors_;
};

}  // namespace nibble::cuda::product
