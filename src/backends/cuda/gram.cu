#include <cutlass/gemm/device/gemm.h>

#include "backends/cuda/executor.h"
#include "backends/cuda/gram.h"
#include "core/error.h"

namespace nibble {
namespace {

constexpr int kThreads = 64;

__global__ void widen_largest(cuda::TensorView tensor, int rows, float* largest) {
  const int col = blockIdx.x * kThreads + threadIdx.x;
  if (col >= tensor.cols) return;
  float most = largest[col];
  for (int64_t row = 0; row < rows; ++row) most = fmaxf(most, fabsf(tensor.data[row * tensor.stride + col]));
  largest[col] = most;
}

class CudaGram final : public Gram {
 public:
  explicit CudaGram(int cols)
      : cols_(cols),
        arena_((cols + int64_t{1}) * cols * sizeof(float)),
        sums_(arena_.take<float>((cols + int64_t{1}) * cols)),
        largest_(sums_ + int64_t{cols} * cols) {}

  // This is a small part of a calibration on a GPU, so it spares neither the upper triangle nor precision.
  void add(Executor& executor, Tensor tensor, int rows) override {
    using cutlass::layout::ColumnMajor;
    using cutlass::layout::RowMajor;
    using Product = cutlass::gemm::device::Gemm<float, ColumnMajor, float, RowMajor, float, RowMajor>;
    const cuda::TensorView in = cuda::settled_view(executor, tensor);
    widen_largest<<<ceil_div(cols_, kThreads), kThreads>>>(in, rows, largest_);
    const cutlass::Status status = Product()({{cols_, cols_, rows},
                                              {in.data, in.stride},
                                              {in.data, in.stride},
                                              {sums_, cols_},
                                              {sums_, cols_},
                                              {1.0F, 1.0F}});
    if (status != cutlass::Status::kSuccess) throw DeviceError("CUDA failed: {}", cutlassGetStatusString(status));
    cuda::check(cudaDeviceSynchronize());
  }

  std::vector<float> triangle() const override {
    std::vector<float> lower(triangle_row(cols_));
    for (int64_t row = 0; row < cols_; ++row) {
      cuda::check(cudaMemcpy(&lower[triangle_row(row)], sums_ + row * cols_, (row + 1) * sizeof(float),
                             cudaMemcpyDeviceToHost));
    }
    return lower;
  }

  std::vector<float> largest() const override {
    std::vector<float> values(cols_);
    cuda::check(cudaMemcpy(values.data(), largest_, cols_ * sizeof(float), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  int cols_;
  cuda::Arena arena_;
  float* sums_;
  float* largest_;
};

}  // namespace

std::unique_ptr<Gram> make_cuda_gram(int cols) { return std::make_unique<CudaGram>(cols); }

}  // namespace nibble
