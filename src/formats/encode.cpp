#include "formats/encode.h"

#include <algorithm>
#include <bit>
#include <cassert>
#include <cmath>
#include <limits>

#include "core/error.h"
#include "core/parallel.h"
#include "core/random.h"
#include "formats/block_encoder.h"

namespace nibble {
namespace {

// Calls body(first_row, weights) on all cores, with runs of decoded rows that together make up the matrix.
void for_decoded_rows(const Matrix& matrix, const std::function<void(int64_t, std::span<const float>)>& body) {
  parallel_for(matrix.rows, rows_per_task(matrix.cols), [&](int64_t begin, int64_t end) {
    thread_local std::vector<float> weights;
    weights.resize((end - begin) * matrix.cols);
    for (int64_t row = begin; row < end; ++row) {
      decode_row(matrix, row, std::span(weights).subspan((row - begin) * matrix.cols));
    }
    body(begin, weights);
  });
}

// Compares bit patterns, among which NaN is above infinity.
float largest_magnitude(std::span<const float> weights) {
  int32_t largest = 0;
#pragma omp simd reduction(max : largest)
  for (size_t i = 0; i < weights.size(); ++i) {
    const int32_t magnitude = std::bit_cast<int32_t>(weights[i]) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  }
  return std::bit_cast<float>(largest);
}

// The largest magnitude in each row, once it is known that `format` can hold them all.
std::vector<float> checked_row_ranges(const Matrix& source, Format format) {
  const float limit = format == Format::kF32    ? std::numeric_limits<float>::max()
                      : format == Format::kBf16 ? Bfloat16{0x7f7f}.value()
                                                : Half::kMax;
  std::vector<float> ranges(source.rows);
  for_decoded_rows(source, [&](int64_t row, std::span<const float> weights) {
    for (; !weights.empty(); weights = weights.subspan(source.cols)) {
      ranges[row++] = largest_magnitude(weights.first(source.cols));
    }
  });
  for (int64_t row = 0; row < source.rows; ++row) {
    if (!std::isfinite(ranges[row])) {
      throw InvalidInput("row {} holds a weight that is not finite ({}); the source is damaged", row, ranges[row]);
    }
    if (ranges[row] > limit) {
      throw InvalidInput("row {} holds a weight of size {}, too large for {}; use f32", row, ranges[row],
                         info(format).name);
    }
  }
  return ranges;
}

// A scale that takes `range` to `stored`, and has a finite reciprocal.
float scale_for(float range, float stored) {
  return range == 0 ? 1 : std::max(range / stored, std::numeric_limits<float>::min());
}

template <typename F>
void encode_floats(const Matrix& source, const std::vector<float>& ranges, Matrix& result) {
  if constexpr (F::kFormat == Format::kFp8) {
    for (const float range : ranges) result.row_scales.push_back(scale_for(range, E4m3::kMax));
  }
  auto* const numbers = reinterpret_cast<typename F::Block*>(allocate(result));
  for_decoded_rows(source, [&](int64_t row, std::span<const float> weights) {
    for (; !weights.empty(); weights = weights.subspan(source.cols), ++row) {
      const float scale = F::kFormat == Format::kFp8 ? result.row_scales[row] : 1;
      std::ranges::transform(weights.first(source.cols), numbers + row * source.cols,
                             [&](float weight) { return F::Block::from(weight / scale); });
    }
  });
}

// The grid that suits blocks drawn from all over the matrix.
template <typename F>
uint8_t choose_grid(const Matrix& source, float scale) {
  constexpr int64_t kSampleBlocks = 256;
  const int64_t row_blocks = source.cols / F::kWeights;
  const int64_t count = std::min(kSampleBlocks, source.rows * row_blocks);
  std::vector<float> sample;
  std::vector<float> row(source.cols);
  for (int64_t i = 0; i < count; ++i) {
    decode_row(source, i * source.rows / count, row);
    const auto block = row.begin() + random_bits(0, i) % row_blocks * F::kWeights;
    sample.insert(sample.end(), block, block + F::kWeights);
  }
  std::vector<double> errors(usable_grids(F::kFormat));
  parallel_for(std::ssize(errors), 1, [&](int64_t grid, int64_t /*end*/) {
    std::vector<typename F::Block> blocks(count);
    errors[grid] = BlockEncoder<F>({.scale = scale, .grid = static_cast<uint8_t>(grid)}).encode(sample, blocks.data());
  });
  return std::ranges::min_element(errors) - errors.begin();
}

template <typename F>
Header header_for(const Matrix& source, const std::vector<float>& ranges) {
  // The block with the largest weight gets an E4M3 scale near 256. That leaves room above it for the search, and 14
  // octaves below it before scales turn subnormal, so that one outlier does not coarsen the whole matrix.
  constexpr float kTopScale = 256;
  const float range = ranges.empty() ? 0 : std::ranges::max(ranges);
  Header header;
  if constexpr (F::kFormat == Format::kNvfp4) header.scale = scale_for(range, kTopScale * F::kLevels[7]);
  if constexpr (HasGrids<F>) {
    header.scale = scale_for(range, kTopScale);
    header.grid = choose_grid<F>(source, header.scale);
  }
  return header;
}

template <typename F>
void encode_blocks(const Matrix& source, const std::vector<float>& ranges, Matrix& result) {
  result.header = header_for<F>(source, ranges);
  auto* const blocks = reinterpret_cast<typename F::Block*>(allocate(result));
  for_decoded_rows(source, [&](int64_t row, std::span<const float> weights) {
    BlockEncoder<F>(result.header).encode(weights, blocks + row * source.cols / F::kWeights);
  });
}

}  // namespace

bool can_encode(Format format) {
  return visit_format(format, []<typename F> { return kEncodable<F>; });
}

void check_can_encode(Format format) {
  if (!can_encode(format)) {
    throw InvalidInput("nibble runs {} but does not quantise to it; choose another type", info(format).name);
  }
}

int usable_grids(Format format) {
  return visit_format(format, []<typename F> {
    int count = 0;
    if constexpr (HasGrids<F>) {
      while (count < F::kGrids && F::magnitude(0, count) * 127 >= 1) ++count;
    }
    return count;
  });
}

Header choose_header(const Matrix& source, Format format) {
  const std::vector<float> ranges = checked_row_ranges(source, format);
  return visit_format(format, [&]<typename F> { return header_for<F>(source, ranges); });
}

Matrix encode(const Matrix& source, Format format) {
  check_can_encode(format);
  assert(source.cols % info(format).block_weights == 0);
  const std::vector<float> ranges = checked_row_ranges(source, format);
  Matrix result{format, source.rows, source.cols};
  visit_format(format, [&]<typename F> {
    if constexpr (FloatFormat<F>) {
      encode_floats<F>(source, ranges, result);
    } else if constexpr (kEncodable<F>) {
      encode_blocks<F>(source, ranges, result);
    }
  });
  return result;
}

}  // namespace nibble
