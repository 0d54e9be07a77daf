#pragma once

#include <memory>
#include <span>
#include <vector>

#include "formats/scale_search.h"

namespace nibble {

// What errors e in a row of weights cost at the output: eᵀHe, where H is the sum of x xᵀ over the inputs, made a
// little more cautious. It is factored as FᵀDF with F unit lower triangular, which is the form of an ErrorMetric.
class OutputMetric {
 public:
  // `products` is H as Gram::triangle lays it out, and `cols` a multiple of kPanel. Runs on all cores.
  OutputMetric(std::span<const float> products, int cols);

  ErrorMetric view() const { return {importance_.data(), feedback_.get(), stride_}; }
  std::span<const float> importance() const { return importance_; }

  // Becomes the metric of weights whose columns are multiplied by `scales`, and whose inputs are divided by them.
  void rescale(std::span<const float> scales);

  // Each row holds a sum c of t xᵀ over the same inputs as H. The weights that best give t from x are w = c H⁻¹. The
  // row becomes F w, which is what adding w to a row's errors adds to the brackets of the metric.
  void solve(std::vector<float>& rows) const;

 private:
  float* row(int64_t index) const { return &feedback_[index * stride_]; }
  void subtract_later_rows(int top);
  void factor_rows(int top, std::span<const float> damping);

  int cols_;
  int64_t stride_;
  std::unique_ptr<float[]> feedback_;
  std::vector<float> importance_;
};

}  // namespace nibble
