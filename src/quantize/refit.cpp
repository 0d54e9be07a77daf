#include "quantize/refit.h"

#include <algorithm>

#include "core/parallel.h"

namespace nibble {
namespace {

// Columns that share one estimate of the agreement. It differs much: the last columns stand for the input's strongest
// directions, and the first for what is left when all others are known.
constexpr int kRun = 16;

}  // namespace

std::vector<float> refit_shifts(const OutputMetric& metric, std::array<std::vector<float>, 2> halves) {
  for (std::vector<float>& half : halves) metric.solve(half);
  std::vector<float>& first = halves[0];
  const std::vector<float>& second = halves[1];
  const std::span<const float> importance = metric.importance();
  // Every row gets an equal say, or the few channels that hold massive activations would decide for all.
  const size_t cols = importance.size();
  std::vector<double> says(first.size() / cols);
  parallel_for(std::ssize(says), kRun, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      double size = 0;
      for (size_t col = 0, at = row * cols; col < cols; ++col, ++at) {
        size += importance[col] * (double{first[at]} * first[at] + double{second[at]} * second[at]);
      }
      says[row] = size > 0 ? 1 / size : 0;
    }
  });
  parallel_for(std::ssize(importance), kRun, [&](int64_t begin, int64_t end) {
    const auto for_each_shift = [&](const auto& body) {
      for (size_t row = 0; row < says.size(); ++row) {
        for (int64_t col = begin; col < end; ++col)
          body(first[row * cols + col], second[row * cols + col], says[row] * importance[col]);
      }
    };
    // Each half gives half of the true shift, and noise of its own.
    double signal = 0;
    double total = 0;
    for_each_shift([&](double one, double other, double weight) {
      signal += 4 * weight * one * other;
      total += weight * (one + other) * (one + other);
    });
    const auto share = static_cast<float>(signal > 0 ? std::min(1.0, signal / total) : 0);
    for_each_shift([&](float& one, float other, double /*weight*/) { one = share * (one + other); });
  });
  return std::move(first);
}

}  // namespace nibble
