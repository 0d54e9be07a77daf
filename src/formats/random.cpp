#include "formats/random.h"

#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "core/parallel.h"
#include "core/random.h"
#include "formats/blocks.h"

namespace nibble {
namespace {

// 65,536 draws from the standard normal distribution, so that one random word gives four weights.
std::span<const float> normal_draws() {
  static const std::vector<float> draws = [] {
    std::vector<float> values;
    constexpr int kRadii = 1 << 15;
    for (int i = 0; i < kRadii; ++i) {
      const float radius = std::sqrt(-2 * std::log((i + 0.5F) / kRadii));
      const float value = radius * std::cos(std::numbers::pi_v<float> * uniform(random_bits(0, i)));
      values.insert(values.end(), {value, -value});
    }
    return values;
  }();
  return draws;
}

// Block scales mostly span two octaves. One E4M3 scale in 16 takes any valid value, subnormals and zero included.
void set_scale(E4m3& d, uint64_t random, float /*size*/) {
  d.bits = bits(random, 0, 4) == 0 ? bits(random, 8, 16) % 0x7f : 0x7e - bits(random, 4, 4);
}
void set_scale(E4m3 (&d)[4], uint64_t random, float size) {
  for (int group = 0; group < 4; ++group) set_scale(d[group], random >> 12 * group, size);
}
void set_scale(Half& d, uint64_t random, float size) { d = Half::from(size * (0.4F + 1.2F * uniform(random))); }
// Rounds up or down so that the mean square is that of the float16 scales.
void set_scale(PowerOfTwo& d, uint64_t random, float size) {
  const float wanted = std::abs(size) * (0.4F + 1.2F * uniform(random));
  d.bits = std::ilogb(wanted) + 128;
  const float excess = wanted / d.value();
  if (excess * excess > 1 + 3 * uniform(random_bits(random, 0))) ++d.bits;
}

// The weights grow in proportion to `size`, unless the format leaves that to the header.
template <typename F>
void fill_row(typename F::Block* blocks, int64_t count, float size, uint64_t key) {
  if constexpr (FloatFormat<F>) {
    const std::span<const float> draws = normal_draws();
    uint64_t random = 0;
    for (int64_t i = 0; i < count; ++i, random >>= 16) {
      if (i % 4 == 0) random = random_bits(key, i);
      blocks[i] = F::Block::from(draws[random & 0xffff] * size);
    }
  } else {
    constexpr int kWords = ceil_div(sizeof(*blocks), 8);
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t block_key = random_bits(key, i);
      uint64_t words[kWords];
      for (int word = 0; word < kWords; ++word) words[word] = random_bits(block_key, word);
      auto& block = blocks[i];
      std::memcpy(&block, words, sizeof(block));
      // Stock levels are lopsided, and real files flip them either way with the sign of the scale.
      const bool flips = !HasFactors<F> && F::kFormat != Format::kQ8_0 && block_key % 2 == 1;
      set_scale(block.d, block_key, flips ? -size : size);
      if constexpr (HasOffsets<F>) {  // On average, zero lies halfway along the codes.
        const float share = HasFactors<F> ? 0.5F : -uniform(random_bits(block_key, kWords));
        block.dmin = Half::from(block.d.value() * ((1 << F::kBits) - 1) * share);
      }
    }
  }
}

Matrix fill(Matrix matrix, float size, uint64_t seed) {
  if (matrix.format == Format::kFp8) {
    constexpr float kStoredRms = 96;  // The largest draw stays within E4M3's range.
    matrix.header.scale = size / kStoredRms;
    size = kStoredRms;
  } else if (matrix.format == Format::kNvfp4 || has_grid(matrix.format)) {
    matrix.header.scale = size;
  }
  uint8_t* const data = allocate(matrix);
  const uint64_t key = random_bits(seed, 0);
  parallel_for(matrix.rows, rows_per_task(matrix.cols), [&](int64_t begin, int64_t end) {
    visit_format(matrix.format, [&]<typename F> {
      const int64_t count = matrix.cols / F::kWeights;
      for (int64_t row = begin; row < end; ++row) {
        fill_row<F>(reinterpret_cast<typename F::Block*>(data) + row * count, count, size, random_bits(key, row));
      }
    });
  });
  return matrix;
}

}  // namespace

Matrix random_matrix(Format format, int64_t rows, int64_t cols, float rms, uint64_t seed, uint8_t grid) {
  assert(cols % info(format).block_weights == 0 && grid < kGqhGrids);
  const Header header{.grid = has_grid(format) ? grid : uint8_t{0}};
  float unit_rms = 1;
  if (info(format).block_weights > 1) {
    const std::vector<float> sample = decode(fill({format, 1, 1 << 15, nullptr, header}, 1, 0));
    unit_rms = std::sqrt(std::inner_product(sample.begin(), sample.end(), sample.begin(), 0.0) / std::ssize(sample));
  }
  return fill({format, rows, cols, nullptr, header}, rms / unit_rms, seed);
}

}  // namespace nibble
