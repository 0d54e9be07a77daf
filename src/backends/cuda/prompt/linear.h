// The linear operator for prompt rows.
#pragma once

#include <vector>

#include "backends/cuda/prompt/product.h"
#include "backends/cuda/prompt/routes.h"
#include "backends/cuda/resources.h"

namespace nibble::cuda {

class PromptLinear {
 public:
  // Takes the int8 route's two bytes for each row from the arena.
  PromptLinear(const Resources& resources, int op, Arena& arena);

  // The most scratch that `run` uses at any width in this closed interval.
  int64_t scratch_bytes(int fewest_rows, int most_rows) const;

  const Route& route(int rows) const { return route_of(method(rows)); }

  // The scratch may hold anything on entry.
  void run(const Rows& in, const Rows& out, int rows, uint8_t* scratch, cudaStream_t stream) const;

 private:
  // Wider batches go through in slabs of so many rows, which bounds the scratch.
  static constexpr int kSlabRows = 4096;

  struct Launch {
    Product product;  // Without what depends on the width.
    float float4_divisor;
  };
  struct Layout;

  LinearMethod method(int rows) const { return is_wide(rows) ? wide_method_ : method_; }
  void add(const Product::Segment& segment, float float4_divisor, Linear::Epilogue epilogue);
  Operand operand_shape(int rows) const;
  Product at_width(Product product, const Operand& operand, uint8_t* expansion) const;
  Layout lay_out(int rows, uint8_t* scratch) const;
  void run_slab(const Rows& in, const Rows& out, int rows, uint8_t* scratch, cudaStream_t stream) const;

  Card card_;
  LinearMethod method_;
  LinearMethod wide_method_;  // Beyond kMostFusedRows.
  Arithmetic arithmetic_;
  Preparation preparation_{};
  int unfused_cols_ = 0;  // Of gate, if SwiGLU is a projection and then a kernel of its own.
  std::vector<Launch> launches_;
};

}  // namespace nibble::cuda
