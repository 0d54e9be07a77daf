// The two dense products in which calibration spends its time on a CPU. A BLAS would be several times the size of the
// whole program, and has no int8 product.
#pragma once

#include <cstdint>
#include <memory>

#include "ops/gram.h"

namespace nibble {

constexpr int kPanel = 64;

// Rows of floats, `stride` apart.
template <typename Float>
struct Strided {
  Float* data;
  int64_t stride;

  Float* operator[](int64_t row) const { return data + row * stride; }
};

// sums += left · right, on one thread. `sums` and `right` have kPanel columns, and `rows` is a multiple of 8.
void add_product(Strided<float> sums, Strided<const float> left, Strided<const float> right, int rows, int depth);

// Rounds each column of each 512 rows to int8, which adds at most 0.3% to the diagonal and keeps the sum positive
// semidefinite. Runs on all cores, and their number does not change the result.
std::unique_ptr<Gram> make_cpu_gram(const Gram::Shape& shape);

}  // namespace nibble
