#pragma once

#include <cstdint>
#include <vector>

#include "ops/backend.h"

namespace nibble {

// Sums x xᵀ over the rows x of an activation tensor. Calibration spends as much on this as on running the model.
class Gram {
 public:
  virtual ~Gram() = default;

  // The leading rows of a visible tensor, on the device that this object was made for.
  virtual void add(Executor& executor, Tensor tensor, int rows) = 0;
  // The lower triangle of the sum, row after row.
  virtual std::vector<float> triangle() const = 0;
  // Each column's largest magnitude.
  virtual std::vector<float> largest() const = 0;
};

// Where a row of such a triangle starts.
constexpr int64_t triangle_row(int64_t row) { return row * (row + 1) / 2; }

}  // namespace nibble
