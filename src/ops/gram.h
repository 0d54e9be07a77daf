#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/backend.h"

namespace nibble {

// Sums x xᵀ over the rows x of an activation tensor, and t xᵀ with a row t of targets for each. Calibration spends as
// much on this as on running the model.
class Gram {
 public:
  struct Shape {
    int cols = 0;
    int target_cols = 0;
    int rows = 0;  // The most that are added at once.
  };

  virtual ~Gram() = default;

  // The leading rows of a visible tensor, on the device that this object was made for. Each is multiplied by its
  // factor, and so are its targets.
  virtual void add(Executor& executor, Tensor tensor, std::span<const float> factors,
                   std::span<const float> targets) = 0;
  // The lower triangle of the sum of x xᵀ, row after row.
  virtual std::vector<float> triangle() const = 0;
  // The sum of t xᵀ since the last call, with a row for each column of the targets.
  virtual std::vector<float> take_target_products() = 0;
  // Each column's largest magnitude, before any factor.
  virtual std::vector<float> largest() const = 0;
};

// Where a row of such a triangle starts.
constexpr int64_t triangle_row(int64_t row) { return row * (row + 1) / 2; }

}  // namespace nibble
