#pragma once

#include <algorithm>

namespace nibble::scheduling {

// Sizes prompt passes to a time, from the speed of the last one. Attention makes a row dearer with its depth, by how
// much is not known: so a deeper row is taken to cost the most that it might, and a shallower one no less.
class Pacer {
 public:
  Pacer(double pass_ms, int first_rows) : pass_ms_(pass_ms), rows_(first_rows) {}

  // The rows that fill a pass, if all are at this depth.
  double rows_at(double depth) const {
    return rows_ * std::min(1.0, (kLeastDoublingDepth + depth_) / (kLeastDoublingDepth + depth));
  }

  // `depth` is the mean over the rows.
  void observe(int rows, double depth, double ms) {
    if (rows < rows_at(depth) / 2 && ms <= pass_ms_) return;  // Its fixed cost would pass for a low speed.
    rows_ = std::max(1.0, rows * pass_ms_ / ms);
    depth_ = depth;
  }

 private:
  static constexpr double kLeastDoublingDepth = 16384;  // For Qwen3.8-27B it is about 100,000.

  double pass_ms_;
  double rows_;
  double depth_ = 0;
};

}  // namespace nibble::scheduling
