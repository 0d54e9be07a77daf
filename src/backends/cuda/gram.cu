#include <cutlass/gemm/device/gemm.h>

#include "backends/cuda/executor.h"
#include "backends/cuda/gram.h"
#include "core/error.h"

namespace nibble {
namespace {

constexpr int kThreads = 64;

// A thread for each column. `largest` may be null.
__global__ void scale_rows(const float* in, int64_t stride, int cols, const float* factors, int rows, float* out,
                           float* largest) {
  const int col = blockIdx.x * kThreads + threadIdx.x;
  if (col >= cols) return;
  float most = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const float value = in[row * stride + col];
    most = fmaxf(most, fabsf(value));
    out[row * cols + col] = value * factors[row];
  }
  if (largest != nullptr) largest[col] = fmaxf(largest[col], most);
}

// Floats on the card, at first zero.
class Floats {
 public:
  explicit Floats(int64_t count) : arena_(count * sizeof(float)), data_(arena_.take<float>(count)) {}

  float* data() const { return data_; }
  void write(std::span<const float> values) const {
    cuda::check(cudaMemcpy(data_, values.data(), values.size_bytes(), cudaMemcpyHostToDevice));
  }
  void read(int64_t first, std::span<float> values) const {
    cuda::check(cudaMemcpy(values.data(), data_ + first, values.size_bytes(), cudaMemcpyDeviceToHost));
  }

 private:
  cuda::Arena arena_;
  float* data_;
};

class CudaGram final : public Gram {
 public:
  explicit CudaGram(const Shape& shape)
      : cols_(shape.cols),
        target_cols_(shape.target_cols),
        sums_((cols_ + target_cols_) * cols_),
        largest_(cols_),
        factors_(shape.rows),
        rows_((cols_ + target_cols_) * shape.rows) {}

  void add(Executor& executor, Tensor tensor, std::span<const float> factors, std::span<const float> targets) override {
    const cuda::TensorView in = cuda::settled_view(executor, tensor);
    const int rows = static_cast<int>(factors.size());
    float* const inputs = rows_.data() + targets.size();
    factors_.write(factors);
    scale_rows<<<ceil_div(cols_, kThreads), kThreads>>>(in.data, in.stride, cols_, factors_.data(), rows, inputs,
                                                        largest_.data());
    add_product(inputs, cols_, inputs, rows, sums_.data());
    if (target_cols_ > 0) {
      rows_.write(targets);
      scale_rows<<<ceil_div(target_cols_, kThreads), kThreads>>>(rows_.data(), target_cols_, target_cols_,
                                                                 factors_.data(), rows, rows_.data(), nullptr);
      add_product(rows_.data(), target_cols_, inputs, rows, sums_.data() + cols_ * cols_);
    }
    cuda::check(cudaDeviceSynchronize());
  }

  std::vector<float> triangle() const override {
    std::vector<float> lower(triangle_row(cols_));
    for (int64_t row = 0; row < cols_; ++row)
      sums_.read(row * cols_, std::span(lower).subspan(triangle_row(row), row + 1));
    return lower;
  }

  std::vector<float> take_target_products() override {
    std::vector<float> products(target_cols_ * cols_);
    sums_.read(cols_ * cols_, products);
    cuda::check(cudaMemset(sums_.data() + cols_ * cols_, 0, std::span(products).size_bytes()));
    return products;
  }

  std::vector<float> largest() const override {
    std::vector<float> values(cols_);
    largest_.read(0, values);
    return values;
  }

 private:
  // sums += leftᵀ · inputs. This is a small part of a calibration on a GPU, so it spares neither the upper triangle nor
  // precision.
  void add_product(const float* left, int left_cols, const float* inputs, int rows, float* sums) const {
    using cutlass::layout::ColumnMajor;
    using cutlass::layout::RowMajor;
    using Product = cutlass::gemm::device::Gemm<float, ColumnMajor, float, RowMajor, float, RowMajor>;
    const int cols = static_cast<int>(cols_);
    const cutlass::Status status = Product()(
        {{left_cols, cols, rows}, {left, left_cols}, {inputs, cols}, {sums, cols}, {sums, cols}, {1.0F, 1.0F}});
    if (status != cutlass::Status::kSuccess) throw DeviceError("CUDA failed: {}", cutlassGetStatusString(status));
  }

  int64_t cols_;
  int64_t target_cols_;
  Floats sums_;  // Of x xᵀ, and then of t xᵀ.
  Floats largest_;
  Floats factors_;
  Floats rows_;  // A batch's targets and then its inputs, times their factors.
};

}  // namespace

std::unique_ptr<Gram> make_cuda_gram(const Gram::Shape& shape) { return std::make_unique<CudaGram>(shape); }

}  // namespace nibble
