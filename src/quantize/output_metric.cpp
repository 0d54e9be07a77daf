// A Cholesky factorisation from the last row up, in panels of rows. Taking that direction makes the factor itself the
// feedback, where GPTQ needs that of the inverse.
#include "quantize/output_metric.h"

#include <algorithm>

#include "core/math.h"
#include "core/parallel.h"
#include "quantize/products.h"

namespace nibble {
namespace {

// Added to the diagonal. The first shrinks the correlations, which a sample of text overstates. The second, a share of
// the median and not of the mean that massive activations would swamp, keeps a channel that the text never excited
// from being treated as free.
constexpr float kOwnDamping = 0.06F;
constexpr float kCommonDamping = 0.01F;

constexpr int kSkew = 16;  // Keeps rows that are a power of two long out of one another's cache sets.

std::vector<float> damping_of(std::span<const float> products, int cols) {
  std::vector<float> damping(cols);
  for (int col = 0; col < cols; ++col) damping[col] = products[triangle_row(col) + col];
  std::vector<float> live = damping;
  std::erase(live, 0.0F);
  std::ranges::sort(live);
  const float median = live.empty() ? 1 : live[live.size() / 2];
  for (float& value : damping) value = kOwnDamping * value + kCommonDamping * median;
  return damping;
}

void subtract_multiple(const float* __restrict from, float multiple, int count, float* __restrict out) {
#pragma omp simd
  for (int i = 0; i < count; ++i) out[i] -= multiple * from[i];
}

}  // namespace

OutputMetric::OutputMetric(std::span<const float> products, int cols)
    : cols_(cols),
      stride_(cols + kSkew),
      feedback_(std::make_unique_for_overwrite<float[]>(cols * stride_)),
      importance_(cols) {
  const std::vector<float> damping = damping_of(products, cols);
  parallel_for(cols, kPanel, [&](int64_t top, int64_t end) {
    for (int64_t index = top; index < end; ++index) {
      std::fill(std::copy_n(&products[triangle_row(index)], index + 1, row(index)), row(index) + end, 0.0F);
      row(index)[index] += damping[index];
    }
  });
  for (int top = cols - kPanel; top >= 0; top -= kPanel) {
    subtract_later_rows(top);
    factor_rows(top, damping);
  }
}

void OutputMetric::subtract_later_rows(int top) {
  const int first = top + kPanel;
  const int depth = cols_ - first;
  const int64_t stride = depth + kSkew;
  std::vector<float> weighted(kPanel * stride);
  parallel_for(depth, 4 * kPanel, [&](int64_t begin, int64_t end) {
    for (int64_t step = begin; step < end; ++step) {
      const float* later = row(first + step) + top;
      for (int i = 0; i < kPanel; ++i) weighted[i * stride + step] = -importance_[first + step] * later[i];
    }
  });
  parallel_for(depth > 0 ? first : 0, kPanel, [&](int64_t side, int64_t /*end*/) {
    add_product({row(top) + side, stride_}, {weighted.data(), stride}, {row(first) + side, stride_}, kPanel, depth);
  });
}

void OutputMetric::factor_rows(int top, std::span<const float> damping) {
  const auto eliminate = [&](int pivot, int64_t side, int count) {
    float* done = row(pivot) + side;
    const float inverse = 1 / importance_[pivot];
#pragma omp simd
    for (int i = 0; i < count; ++i) done[i] *= inverse;
    for (int above = top; above < pivot; ++above) {
      subtract_multiple(done, row(pivot)[above] * importance_[pivot], count, row(above) + side);
    }
  };
  for (int pivot = top + kPanel - 1; pivot >= top; --pivot) {
    importance_[pivot] = std::max(row(pivot)[pivot], damping[pivot]);  // Only rounding can take it lower.
    eliminate(pivot, top, pivot - top);
  }
  parallel_for(top, 2 * kPanel, [&](int64_t side, int64_t end) {
    for (int pivot = top + kPanel - 1; pivot >= top; --pivot) eliminate(pivot, side, static_cast<int>(end - side));
  });
}

// Substitutes backwards in z F = c, and divides z by D. Solved columns are kept negated, so that products can be added.
void OutputMetric::solve(std::vector<float>& rows) const {
  const size_t size = rows.size();
  rows.resize(round_up(size / cols_, kPanel) * cols_);
  parallel_for(std::ssize(rows) / cols_, kPanel, [&](int64_t top, int64_t /*end*/) {
    const Strided<float> panel{&rows[top * cols_], cols_};
    for (int side = cols_ - kPanel; side >= 0; side -= kPanel) {
      const int solved = side + kPanel;
      add_product({panel.data + side, cols_}, {panel.data + solved, cols_},
                  {row(side) + side + kPanel * stride_, stride_}, kPanel, cols_ - solved);
      for (int col = solved - 1; col >= side; --col) {
        for (int i = 0; i < kPanel; ++i) {
          subtract_multiple(row(col) + side, panel[i][col], col - side, panel[i] + side);
          panel[i][col] = -panel[i][col];
        }
      }
    }
    for (int i = 0; i < kPanel; ++i) {
      for (int col = 0; col < cols_; ++col) panel[i][col] /= -importance_[col];
    }
  });
  rows.resize(size);
}

void OutputMetric::rescale(std::span<const float> scales) {
  parallel_for(cols_, kPanel, [&](int64_t top, int64_t end) {
    for (int64_t index = top; index < end; ++index) {
      float* feedback = row(index);
      const float scale = scales[index];
#pragma omp simd
      for (int64_t col = 0; col < index; ++col) feedback[col] *= scale / scales[col];
      importance_[index] /= scale * scale;
    }
  });
}

}  // namespace nibble
