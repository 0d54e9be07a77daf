// The targets of the cpu back end.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3 | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_ALL_SVE | HWY_RVV)

#include "quantize/products.h"

#include <algorithm>

#include "core/math.h"
#include "core/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quantize/products.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#ifndef NIBBLE_PRODUCTS_TYPES
#define NIBBLE_PRODUCTS_TYPES
namespace nibble {
namespace {

constexpr int kBandCols = 16;
constexpr int kBandRows = 512;
constexpr int kSquare = 256;  // The sums of so many columns, and the bands that feed them, fit a second-level cache.

// Some rows of some columns in int8. A word holds four rows of one column.
struct alignas(64) Band {
  int32_t words[kBandRows / 4][kBandCols];
  int32_t raised[kBandRows / 4][kBandCols];  // With 128 added to each byte: one side of a product must be unsigned.
  int32_t excess[kBandCols];                 // What that adds to a product with each column.
  float scales[kBandCols];
  float largest[kBandCols];  // Before the rows' factors.
};

struct alignas(64) Square {
  float sums[kSquare][kSquare];
};

}  // namespace
}  // namespace nibble
#endif

HWY_BEFORE_NAMESPACE();
namespace nibble::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
constexpr hn::CappedTag<float, kBandCols> kF32;
constexpr hn::RebindToSigned<decltype(kF32)> kI32;
constexpr hn::Repartition<int8_t, decltype(kF32)> kI8;
constexpr hn::Repartition<uint8_t, decltype(kF32)> kU8;
constexpr int kLanes = hn::MaxLanes(kF32);
constexpr int kTileRows = HWY_REGISTERS >= 32 ? 8 : 4;
constexpr int kTileCols = 2 * kLanes;

// Sums add(left(row, step), right(col, step), sum) over the steps in registers, and hands each sum to `finish`.
template <typename Sum>
HWY_INLINE void multiply_tile(int steps, Sum zero, const auto& left, const auto& right, const auto& add,
                              const auto& finish) {
  Sum sums[kTileRows][2];
#pragma GCC unroll 8
  for (auto& pair : sums) pair[0] = pair[1] = zero;
  for (int step = 0; step < steps; ++step) {
    const auto first = right(0, step);
    const auto second = right(kLanes, step);
#pragma GCC unroll 8
    for (int row = 0; row < kTileRows; ++row) {
      const auto factor = left(row, step);
      sums[row][0] = add(factor, first, sums[row][0]);
      sums[row][1] = add(factor, second, sums[row][1]);
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kTileRows; ++row) {
    finish(row, 0, sums[row][0]);
    finish(row, kLanes, sums[row][1]);
  }
}

void add_product(Strided<float> sums, Strided<const float> left, Strided<const float> right, int rows, int depth) {
  constexpr int kSteps = 512;  // So many rows of `right` stay in the second-level cache.
  for (int first = 0; first < depth; first += kSteps) {
    for (int top = 0; top < rows; top += kTileRows) {
      for (int side = 0; side < kPanel; side += kTileCols) {
        multiply_tile(
            std::min(kSteps, depth - first), hn::Zero(kF32),
            [&](int row, int step) HWY_ATTR { return hn::Set(kF32, (left[top + row] + first)[step]); },
            [&](int col, int step) HWY_ATTR { return hn::LoadU(kF32, right[first + step] + side + col); },
            [](auto a, auto b, auto sum) HWY_ATTR { return hn::MulAdd(a, b, sum); },
            [&](int row, int col, auto sum) HWY_ATTR {
              float* out = sums[top + row] + side + col;
              hn::StoreU(hn::Add(hn::LoadU(kF32, out), sum), kF32, out);
            });
      }
    }
  }
}

// Takes each row times its factor. What lies beyond `rows` and `cols` is zero.
void fill_band(Strided<const float> values, const float* factors, int rows, int cols, Band& band) {
  alignas(64) float copy[kBandRows][kBandCols];  // The rows are often a power of two apart, and would not stay cached.
  for (int col = 0; col < kBandCols; col += kLanes) {
    auto largest = hn::Set(kF32, 1e-30F);
    auto largest_given = hn::Zero(kF32);
    for (int row = 0; row < kBandRows; ++row) {
      auto value = hn::Zero(kF32);
      if (row < rows && col < cols) {
        value = hn::LoadN(kF32, values[row] + col, cols - col);
        largest_given = hn::Max(largest_given, hn::Abs(value));
        value = hn::Mul(value, hn::Set(kF32, factors[row]));
      }
      largest = hn::Max(largest, hn::Abs(value));
      hn::Store(value, kF32, &copy[row][col]);
    }
    hn::Store(largest_given, kF32, &band.largest[col]);
    const auto inverse = hn::Div(hn::Set(kF32, 127), largest);
    auto total = hn::Zero(kI32);
    for (int step = 0; step < kBandRows / 4; ++step) {
      auto word = hn::Zero(kI32);
      for (int byte = 0; byte < 4; ++byte) {
        const auto level = hn::NearestInt(hn::Mul(hn::Load(kF32, &copy[4 * step + byte][col]), inverse));
        total = hn::Add(total, level);
        word = hn::Or(word, hn::ShiftLeftSame(hn::And(level, hn::Set(kI32, 255)), 8 * byte));
      }
      hn::Store(word, kI32, &band.words[step][col]);
      hn::Store(hn::Xor(word, hn::BitCast(kI32, hn::Set(kU8, 128))), kI32, &band.raised[step][col]);
    }
    hn::Store(hn::ShiftLeft<7>(total), kI32, &band.excess[col]);
    hn::Store(hn::Div(largest, hn::Set(kF32, 127)), kF32, &band.scales[col]);
  }
}

// Adds the products of kSquare columns from `left` on with as many from `right` on.
void add_square(const Band* left, const Band* right, Square& square) {
  for (int side = 0; side < kSquare; side += kTileCols) {
    const Band* across = right + side / kBandCols;
    const int lane = side % kBandCols;
    for (int top = left == right ? side / kTileRows * kTileRows : 0; top < kSquare; top += kTileRows) {
      const Band& down = left[top / kBandCols];
      const int first = top % kBandCols;
      multiply_tile(
          kBandRows / 4, hn::Zero(kI32),
          [&](int row, int step) HWY_ATTR { return hn::BitCast(kU8, hn::Set(kI32, (down.raised[step] + first)[row])); },
          [&](int col, int step) HWY_ATTR {
            return hn::BitCast(kI8, hn::Load(kI32, across[col / kBandCols].words[step] + lane + col % kBandCols));
          },
          [](auto a, auto b, auto sum) HWY_ATTR {
            sum = hn::SumOfMulQuadAccumulate(kI32, a, b, sum);
#if HWY_TARGET == HWY_AVX3_DL
            asm("" : "+v"(sum.raw));  // Or GCC keeps each sum in two types, and copies between them at every step.
#endif
            return sum;
          },
          [&](int row, int col, auto sum) HWY_ATTR {
            const Band& band = across[col / kBandCols];
            const int at = lane + col % kBandCols;
            const auto exact = hn::ConvertTo(kF32, hn::Sub(sum, hn::Load(kI32, band.excess + at)));
            const auto scale = hn::Mul(hn::Load(kF32, band.scales + at), hn::Set(kF32, down.scales[first + row]));
            float* out = &square.sums[top + row][side + col];
            hn::Store(hn::MulAdd(exact, scale, hn::Load(kF32, out)), kF32, out);
          });
    }
  }
}

}  // namespace
}  // namespace nibble::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nibble {
namespace {

HWY_EXPORT(add_product);
HWY_EXPORT(fill_band);
HWY_EXPORT(add_square);

// The targets count as further columns, whose products with one another are left out.
class CpuGram final : public Gram {
 public:
  explicit CpuGram(const Shape& shape)
      : cols_(shape.cols),
        target_cols_(shape.target_cols),
        sides_(ceil_div(cols_, kSquare)),
        all_sides_(sides_ + ceil_div(target_cols_, kSquare)),
        squares_(square_index(all_sides_, 0)),
        largest_(cols_) {}

  void add(Executor& executor, Tensor tensor, std::span<const float> factors, std::span<const float> targets) override {
    const int rows = static_cast<int>(factors.size());
    values_.resize(rows * cols_);
    executor.read_into(tensor, values_);
    const int64_t across = all_sides_ * kSquareBands;
    bands_.resize(ceil_div(rows, kBandRows) * across);
    parallel_for(std::ssize(bands_), kSquareBands, [&](int64_t begin, int64_t end) {
      const int64_t row = begin / across * kBandRows;
      const int64_t side = begin % across / kSquareBands;
      const Strided<const float> from = side < sides_ ? Strided<const float>{values_.data(), cols_}
                                                      : Strided<const float>{targets.data(), target_cols_};
      for (int64_t index = begin; index < end; ++index) {
        const int64_t col =
            std::min((side < sides_ ? side : side - sides_) * kSquare + (index - begin) * kBandCols, from.stride);
        HWY_DYNAMIC_DISPATCH(fill_band)
        ({from[row] + col, from.stride}, &factors[row], rows - row, from.stride - col, bands_[index]);
      }
    });
    for (int64_t first = 0; first < std::ssize(bands_); first += across) {
      for (int64_t col = 0; col < cols_; ++col) {
        largest_[col] = std::max(largest_[col], bands_[first + col / kBandCols].largest[col % kBandCols]);
      }
    }
    parallel_for(all_sides_ * sides_, 1, [&](int64_t index, int64_t /*end*/) {
      const int64_t down = index / sides_;
      const int64_t side = index % sides_;
      for (int64_t first = 0; side <= down && first < std::ssize(bands_); first += across) {
        HWY_DYNAMIC_DISPATCH(add_square)
        (&bands_[first + down * kSquareBands], &bands_[first + side * kSquareBands],
         squares_[square_index(down, side)]);
      }
    });
  }

  std::vector<float> triangle() const override {
    std::vector<float> lower(triangle_row(cols_));
    for (int64_t row = 0; row < cols_; ++row) copy_row(row, row + 1, &lower[triangle_row(row)]);
    return lower;
  }

  std::vector<float> take_target_products() override {
    std::vector<float> products(target_cols_ * cols_);
    for (int64_t row = 0; row < target_cols_; ++row) copy_row(sides_ * kSquare + row, cols_, &products[row * cols_]);
    std::fill(squares_.begin() + triangle_row(sides_), squares_.end(), Square{});
    return products;
  }

  std::vector<float> largest() const override { return largest_; }

 private:
  static constexpr int64_t kSquareBands = kSquare / kBandCols;

  int64_t square_index(int64_t down, int64_t side) const {
    return triangle_row(std::min(down, sides_)) + std::max<int64_t>(down - sides_, 0) * sides_ + side;
  }

  void copy_row(int64_t row, int64_t count, float* out) const {
    for (int64_t col = 0; col < count; col += kSquare) {
      const Square& square = squares_[square_index(row / kSquare, col / kSquare)];
      std::copy_n(square.sums[row % kSquare], std::min<int64_t>(kSquare, count - col), out + col);
    }
  }

  int64_t cols_;
  int64_t target_cols_;
  int64_t sides_;  // In squares.
  int64_t all_sides_;
  std::vector<Square> squares_;  // Those of the lower triangle, and then the targets' rows of them.
  std::vector<float> largest_;
  std::vector<float> values_;  // These two hold a batch.
  std::vector<Band> bands_;
};

}  // namespace

void add_product(Strided<float> sums, Strided<const float> left, Strided<const float> right, int rows, int depth) {
  HWY_DYNAMIC_DISPATCH(add_product)(sums, left, right, rows, depth);
}

std::unique_ptr<Gram> make_cpu_gram(const Gram::Shape& shape) { return std::make_unique<CpuGram>(shape); }

}  // namespace nibble
#endif
