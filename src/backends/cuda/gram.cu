#include <cutlass/gemm/device/gemm.h>

#include "backends/cuda/gram.h"
#include "backends/cuda/runtime.h"
#include "core/error.h"

namespace nibble {
namespace {

class CudaGram final : public Gram {
 public:
  CudaGram(int cols, int max_rows)
      : cols_(cols),
        arena_(int64_t{cols} * (cols + max_rows) * sizeof(float)),
        sums_(arena_.take<float>(int64_t{cols} * (cols + max_rows))),
        rows_(sums_ + int64_t{cols} * cols) {}

  // Copying the rows takes longer than multiplying them, so this spares neither the upper triangle nor precision.
  void add(std::span<const float> rows) override {
    using cutlass::layout::ColumnMajor;
    using cutlass::layout::RowMajor;
    using Product = cutlass::gemm::device::Gemm<float, ColumnMajor, float, RowMajor, float, RowMajor>;
    cuda::check(cudaMemcpy(rows_, rows.data(), rows.size_bytes(), cudaMemcpyHostToDevice));
    const cutlass::Status status = Product()({{cols_, cols_, static_cast<int>(rows.size() / cols_)},
                                              {rows_, cols_},
                                              {rows_, cols_},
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

 private:
  int cols_;
  cuda::Arena arena_;
  float* sums_;
  float* rows_;
};

}  // namespace

std::unique_ptr<Gram> make_cuda_gram(int cols, int max_rows) { return std::make_unique<CudaGram>(cols, max_rows); }

}  // namespace nibble
