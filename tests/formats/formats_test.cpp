#include <doctest/doctest.h>
#include <hwy/highway.h>
#include <rapidcheck.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <set>

#include "core/error.h"
#include "formats/blocks.h"
#include "formats/encode.h"
#include "formats/random.h"

namespace nibble {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

Matrix float_matrix(const std::vector<float>& weights, int64_t cols) {
  Matrix matrix{Format::kF32, std::ssize(weights) / cols, cols};
  std::memcpy(allocate(matrix), weights.data(), weights.size() * sizeof(float));
  return matrix;
}

std::vector<float> gaussian(int64_t count, float rms, uint64_t seed) {
  return decode(random_matrix(Format::kF32, 1, count, rms, seed));
}

bool same_bytes(const Matrix& a, const Matrix& b) {
  return std::ranges::equal(std::span(a.data.get(), a.bytes()), std::span(b.data.get(), b.bytes()));
}

double relative_error(std::span<const float> actual, std::span<const float> expected) {
  double error = 0;
  double energy = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(double{actual[i]} - expected[i], 2);
    energy += std::pow(double{expected[i]}, 2);
  }
  return std::sqrt(error / energy);
}

// No code beats 2^-bits on Gaussian weights, and the block formats come within a factor of 1.4 to 1.9 of that. The
// floats are held to half a unit in the last place of FP8 or BF16.
double error_bound(const FormatInfo& format) {
  if (format.block_weights == 1) return format.format == Format::kFp8 ? 0x1p-4 : 0x1p-8;
  return 2.1 * std::exp2(-8.0 * format.block_bytes / format.block_weights);
}

std::vector<FormatInfo> encodable_formats() {
  std::vector<FormatInfo> formats(all_formats().begin(), all_formats().end());
  std::erase_if(formats, [](const FormatInfo& format) { return !can_encode(format.format); });
  return formats;
}

template <typename Check>
void for_each_format(const Check& check) {
  for (const FormatInfo& format : all_formats()) {
    INFO(format.name);
    visit_format(format.format, check);
  }
}

TEST_CASE("formats are found by name and by id") {
  for (const FormatInfo& format : all_formats()) {
    CHECK(find_format(format.name) == format.format);
    CHECK(find_format(format.gguf_id) == format.format);
  }
  CHECK(!find_format("gqh5"));
  CHECK(!find_format(107U));
}

TEST_CASE("small floats overflow, saturate and keep NaN") {
  CHECK(Half::from(65519.996F).bits == 0x7bff);
  CHECK(Half::from(-65520).bits == 0xfc00);
  CHECK(Bfloat16::from(std::numeric_limits<float>::max()).value() == kInfinity);
  CHECK(E4m3::from(465).value() == 448);
  CHECK(E4m3::from(-kInfinity).value() == -448);
  for (const uint32_t word : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    const auto nan = std::bit_cast<float>(word);
    CHECK(std::isnan(Half::from(nan).value()));
    CHECK(std::isnan(Bfloat16::from(nan).value()));
    CHECK(std::isnan(E4m3::from(nan).value()));
  }
}

TEST_CASE("the GQH tables follow their formulas") {
  for (int grid = 0; grid < kGqhGrids; ++grid) {
    for (int rank = 0; rank < 8; ++rank) {
      CHECK(std::abs(kGqh4Magnitudes[grid][rank] / std::pow((rank + 1) / 8.0, 1 + grid * 2.0 / 11) - 1) < 1e-6);
    }
    CHECK(kGqh2InnerMagnitudes[grid] == static_cast<float>(0.05 * std::pow(12, grid / 11.0)));
  }
  int sum = 0;
  for (const auto& row : kGqh2Codebook) sum = std::accumulate(row, row + 8, sum);
  CHECK(sum == 35897);
}

TEST_CASE("decode_row gives the bits of each format's own decode") {
  for_each_format([]<typename F> {
    Matrix matrix = random_matrix(F::kFormat, 3, 512, 0.02F, 1);
    matrix.header.divides = F::kFormat == Format::kNvfp4;
    std::vector<float> expected(matrix.rows * matrix.cols);
    for (size_t i = 0; i < expected.size(); ++i) {
      expected[i] = F::decode(blocks_at<F>(matrix.row(0))[i / F::kWeights], i % F::kWeights, matrix.header);
    }
    CHECK(same_bytes(float_matrix(decode(matrix), 512), float_matrix(expected, 512)));
  });
}

TEST_CASE("random matrices have the size asked for, and depend on the seed alone") {
  for (const FormatInfo& format : all_formats()) {
    INFO(format.name);
    for (const float rms : {0.005F, 1.0F}) {
      const Matrix matrix = random_matrix(format.format, 256, 1024, rms, 7, 2);
      const std::vector<float> weights = decode(matrix);
      const double count = std::ssize(weights);
      CHECK(std::abs(std::accumulate(weights.begin(), weights.end(), 0.0) / count) < 0.02 * rms);
      const double energy = std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0);
      CHECK(std::abs(std::sqrt(energy / count) / rms - 1) < 0.1);
      CHECK(matrix.header.grid == (has_grid(format.format) ? 2 : 0));
      CHECK(same_bytes(matrix, random_matrix(format.format, 256, 1024, rms, 7, 2)));
      CHECK(!same_bytes(matrix, random_matrix(format.format, 256, 1024, rms, 8, 2)));
    }
  }
}

TEST_CASE("random matrices hold every code and factor") {
  for_each_format([]<typename F> {
    if constexpr (!FloatFormat<F>) {
      const Matrix matrix = random_matrix(F::kFormat, 1, 1 << 16, 1, 3);
      std::set<int> codes;
      std::set<int> factors;
      for (int i = 0; i < matrix.cols; ++i) {
        const auto& block = blocks_at<F>(matrix.row(0))[i / F::kWeights];
        if constexpr (GroupedFormat<F>) codes.insert(F::code(block, i % F::kWeights));
        if constexpr (CodebookFormat<F>) codes.insert(F::index(block, i % 32));
        if constexpr (HasFactors<F>) factors.insert(F::factor(block, i % F::kWeights / F::kGroup));
        if constexpr (F::kFormat == Format::kNvfp4) factors.insert(block.d[i % 4].bits);
      }
      if constexpr (GroupedFormat<F>) CHECK(codes.size() == 1 << F::kBits);
      if constexpr (CodebookFormat<F>) CHECK(codes.size() == F::kRows);
      if constexpr (HasFactors<F>) {
        const int step = F::kMinFactor == 1 ? 2 : 1;  // The IQ types have only odd ones.
        CHECK(factors.size() == (F::kMaxFactor - F::kMinFactor) / step + 1);
      }
      if constexpr (F::kFormat == Format::kNvfp4) CHECK(*factors.rbegin() == 0x7e);
    }
  });
}

TEST_CASE("encoding keeps the error near the format's size at any shape and scale") {
  CHECK(rc::check([] {
    const FormatInfo format = *rc::gen::elementOf(encodable_formats());
    const int64_t cols = format.block_weights * *rc::gen::resize(100, rc::gen::inRange(1, 8));
    const int64_t rows = ceil_div(2048, cols) + *rc::gen::inRange(0, 3);
    const float rms = std::exp2(*rc::gen::resize(100, rc::gen::inRange(-10, 13)));
    const std::vector<float> weights = gaussian(rows * cols, rms, *rc::gen::arbitrary<uint64_t>());
    RC_ASSERT(relative_error(decode(encode(float_matrix(weights, cols), format.format)), weights) <
              error_bound(format));
  }));
}

TEST_CASE("encoding what a format decodes to loses far less than the first time") {
  const std::vector<float> weights = gaussian(1 << 13, 0.02F, 1);
  for (const FormatInfo& format : encodable_formats()) {
    INFO(format.name);
    const Matrix once = encode(float_matrix(weights, 256), format.format);
    const double second_error = relative_error(decode(encode(once, format.format)), decode(once));
    CHECK(second_error <= 0.5 * relative_error(decode(once), weights));
  }
}

TEST_CASE("zeros stay zeros, and extreme weights stay finite") {
  for (const FormatInfo& format : encodable_formats()) {
    INFO(format.name);
    CHECK(decode(encode(float_matrix(std::vector(512, 0.0F), 256), format.format)) == std::vector(512, 0.0F));
    for (const float constant : {65504.0F, -65504.0F, 1e4F, 0.3F, -0.3F, 1e-20F, -1e-44F}) {
      INFO(constant);
      const std::vector<float> weights(256, constant);
      const double error = relative_error(decode(encode(float_matrix(weights, 256), format.format)), weights);
      const bool in_range = std::abs(constant) > 1e-10 && std::abs(constant) <= 1e4;  // Of a float16 block scale.
      CHECK(error <= (in_range ? error_bound(format) : 1));
    }
  }
}

TEST_CASE("an outlier coarsens only its own block") {
  std::vector<float> weights = gaussian(1 << 14, 0.01F, 2);
  weights[0] = 200;
  for (const FormatInfo& format : encodable_formats()) {
    INFO(format.name);
    const std::vector<float> decoded = decode(encode(float_matrix(weights, 256), format.format));
    CHECK(std::abs(decoded[0] / weights[0] - 1) < error_bound(format));
    CHECK(relative_error(std::span(decoded).subspan(256), std::span(weights).subspan(256)) < error_bound(format));
  }
}

TEST_CASE("the grid follows the weights' tails, and always suits int8 kernels") {
  std::vector<float> weights = gaussian(1 << 14, 1, 3);
  const int gaussian_grid = encode(float_matrix(weights, 256), Format::kGqh4).header.grid;
  CHECK((gaussian_grid == 2 || gaussian_grid == 3));
  for (float& weight : weights) weight = std::pow(weight, 5);
  CHECK(encode(float_matrix(weights, 256), Format::kGqh4).header.grid == 7);
}

TEST_CASE("Q8_0 keeps clear of -128 and of negative scales") {
  const Matrix matrix = encode(float_matrix(gaussian(1 << 14, 1, 4), 256), Format::kQ8_0);
  CHECK(std::ranges::all_of(std::span(blocks_at<Q8_0>(matrix.row(0)), 512), [](const Q8_0::Block& block) {
    return block.d.value() > 0 && std::ranges::min(block.levels) >= -127;
  }));
}

TEST_CASE("every instruction set encodes to the same bytes") {
  const Matrix source = float_matrix(gaussian(1 << 12, 0.02F, 5), 256);
  for (const FormatInfo& format : encodable_formats()) {
    const Matrix best = encode(source, format.format);
    for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
      INFO(format.name, " on ", std::string_view(hwy::TargetName(target)));
      hwy::SetSupportedTargetsForTest(target);
      CHECK(same_bytes(encode(source, format.format), best));
    }
    hwy::SetSupportedTargetsForTest(0);
  }
}

TEST_CASE("weights that a format cannot hold are refused") {
  std::vector<float> weights(1024, 1.0F);
  for (const FormatInfo& format : encodable_formats()) {
    for (const float bad : {kInfinity, -std::numeric_limits<float>::quiet_NaN()}) {
      weights[600] = bad;
      CHECK_THROWS_WITH_AS(encode(float_matrix(weights, 256), format.format),
                           doctest::Contains("row 2 holds a weight that is not finite"), InvalidInput);
    }
  }
  weights[600] = 1e5;
  CHECK_THROWS_WITH_AS(encode(float_matrix(weights, 256), Format::kIq3S), doctest::Contains("does not quantise to it"),
                       InvalidInput);
  CHECK_THROWS_WITH_AS(encode(float_matrix(weights, 256), Format::kF16), doctest::Contains("too large for f16"),
                       InvalidInput);
  CHECK(decode(encode(float_matrix(weights, 256), Format::kF32)) == weights);
}

}  // namespace
}  // namespace nibble
