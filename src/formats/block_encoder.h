// Turns weights into the blocks of one format, a tile of sixteen groups at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "formats/blocks.h"
#include "formats/scale_search.h"

namespace nibble {

// Where a format's best scales lie. On Gaussian, heavy-tailed and real weights, a search five to twenty times as wide
// lowers the error by about 0.5% or less up to 4.3 bits a weight, and by about 2% at most above.
struct Tuning {
  float centre;  // The first guess, as a multiple of the scale that just reaches a group's extreme weight.
  Window window;
  // Formats with factors try so many block scales, from the one whose top factor gives `first` times the largest guess.
  int block_scales = 1;
  float first = 1;
  float step = 0;
};

inline Tuning tuning(Format format) {
  switch (format) {
    case Format::kGqh4: return {1.06, {2}, 4, 0.92, 0.09};
    case Format::kGqh3: return {1.0, {2}, 3, 0.9, 0.09};
    case Format::kGqh2H: return {0.76, {3}, 3, 0.88, 0.09};
    case Format::kGqh2C: return {1.1, {3}, 2, 1.0, 0.1};
    case Format::kNvfp4: return {1.25, {6, 0.055}};
    case Format::kQ8_0: return {1.02, {12, 0.002}};
    case Format::kQ5_0: return {1.01, {7, 0.01}};
    case Format::kQ4_0: return {1.02, {7, 0.02}};
    case Format::kIq4Nl: return {1.05, {7, 0.02, true}};
    case Format::kIq4Xs: return {1.05, {4, 0.03, true}, 2, 1, 0.06};
    case Format::kQ3K: return {1.02, {4, 0.04, true}, 1, 1.03};
    case Format::kQ6K: return {1.04, {7, 0.007, true}, 1, 1.03};
    case Format::kQ2K: return {0.88, {2, 0, false, 2}, 2, 1, 0.08};
    default: return {1.0, {4, 0.015, false, 2}, 1, 1.02};  // Q4_K and Q5_K.
  }
}

template <typename F>
class BlockEncoder {
 public:
  using Block = typename F::Block;

  explicit BlockEncoder(const Header& header) : header_(header) {
    tile_.group = F::kGroup;
    if constexpr (GroupedFormat<F>) {
      codes_.resize(1 << F::kBits);
      std::iota(codes_.begin(), codes_.end(), 0);
      // ggml's x86 kernels negate Q8_0's levels, so those files never hold -128.
      if (F::kFormat == Format::kQ8_0) codes_.erase(codes_.begin());
      const auto level = [&](int code) { return F::level(code, header); };
      std::ranges::stable_sort(codes_, {}, level);
      for (const int code : codes_) levels_.values.push_back(level(code));
      levels_.kind = HasIntegerLevels<F>                                ? Levels::Kind::kIntegers
                     : levels_.values.front() == -levels_.values.back() ? Levels::Kind::kSymmetricTable
                                                                        : Levels::Kind::kTable;
    }
  }

  // Returns the squared error, in units of the header's scale.
  double encode(std::span<const float> weights, Block* blocks) {
    double error = 0;
    for (size_t first = 0; first < weights.size(); first += kTileWeights) {
      const auto part = weights.subspan(first, std::min(kTileWeights, weights.size() - first));
      std::array<Block, kLanes / kGroups> encoded{};
      fill_tile(part);
      if constexpr (HasFactors<F>) {
        error += choose_factors(encoded);
      } else {
        error += choose_scales(encoded);
      }
      write_codes(encoded);
      std::copy_n(encoded.begin(), part.size() / F::kWeights, blocks + first / F::kWeights);
    }
    return error;
  }

 private:
  static constexpr int kGroups = F::kWeights / F::kGroup;
  static constexpr size_t kTileWeights = kLanes * F::kGroup;
  static constexpr bool kRatios = HasGrids<F> || CodebookFormat<F>;
  using Scale = std::remove_extent_t<decltype(Block::d)>;
  using Blocks = std::span<Block, kLanes / kGroups>;

  static constexpr Storable storable() {
    if constexpr (HasFactors<F>) return {F::kMinFactor, F::kMaxFactor};
    if (std::is_same_v<Scale, E4m3>) return {0, E4m3::kMax, 3, 0x1p-9};
    return {F::kFormat == Format::kQ8_0 ? 0 : -Half::kMax, Half::kMax, 10, 0x1p-24};
  }

  // Never zero, and rounded up so that a coarse subnormal does not clip its block.
  static Scale block_scale(float wanted) {
    Scale scale = Scale::from(std::min(wanted, Scale::kMax));
    if (scale.bits == 0 || scale.value() < std::min(wanted, Scale::kMax)) ++scale.bits;
    return scale;
  }

  void fill_tile(std::span<const float> weights) {
    if (weights.size() < kTileWeights) tile_.weights = {};
    const float inverse = 1 / header_.scale;
    for (size_t lane = 0; lane < weights.size() / F::kGroup; ++lane) {
      for (int i = 0; i < F::kGroup; ++i) tile_.weights[i][lane] = weights[lane * F::kGroup + i] * inverse;
    }
    if constexpr (CodebookFormat<F>) match_codebook(tile_);
  }

  // The scale under which the levels just span a group. `least` is at most 0.
  float reaching_scale(float least, float most) const {
    const float extreme = most > -least ? most : least;
    if (CodebookFormat<F>) return std::abs(extreme);
    if (HasOffsets<F>) return (most - least) / levels_.values.back();
    if (storable().least == 0) return std::abs(extreme) / levels_.values.back();
    return extreme / levels_.values.front();  // The lowest level is the largest, and the scale's sign is free.
  }

  Guess first_guess() const {
    Lanes least{};
    Lanes most = tile_.weights[0];
    for (int i = 0; i < F::kGroup; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const float weight = tile_.weights[i][lane];
        least[lane] = weight < least[lane] ? weight : least[lane];
        most[lane] = weight > most[lane] ? weight : most[lane];
      }
    }
    Guess guess;
    for (int lane = 0; lane < kLanes; ++lane) {
      guess.scale[lane] = tuning_.centre * reaching_scale(least[lane], most[lane]);
      guess.middle[lane] = (least[lane] + most[lane]) / 2;
    }
    guess.unit.fill(1);
    return guess;
  }

  // Sets the block's `d` and `dmin` so that the top factor gives `stretch` times the largest guess among its groups.
  void set_block_scales(Block& block, int first_lane, float stretch, Guess& guess) const {
    float scale = 0;
    float offset = 0;
    for (int lane = first_lane; lane < first_lane + kGroups; ++lane) {
      scale = std::max(scale, std::abs(guess.scale[lane]));
      if constexpr (HasOffsets<F>)
        offset = std::max(offset, guess.scale[lane] * levels_.values.back() / 2 - guess.middle[lane]);
    }
    block.d = block_scale(stretch * scale / (kRatios ? 1 : F::kMaxFactor));
    std::fill_n(&guess.unit[first_lane], kGroups, block.d.value() / (kRatios ? F::kMaxFactor : 1));
    if constexpr (HasOffsets<F>) {
      block.dmin = block_scale(stretch * offset / F::kMaxFactor);
      std::fill_n(&guess.offset_unit[first_lane], kGroups, block.dmin.value());
    }
  }

  // For the formats whose groups each have a float scale. Returns the squared error.
  float choose_scales(Blocks blocks) const {
    const Fit fit = search_scales(tile_, levels_, storable(), tuning_.window, first_guess());
    for (int lane = 0; lane < kLanes; ++lane) {
      if constexpr (kGroups == 1) {
        blocks[lane].d = Scale::from(fit.factor[lane]);
      } else {
        blocks[lane / kGroups].d[lane % kGroups] = Scale::from(fit.factor[lane]);
      }
    }
    return std::accumulate(fit.error.begin(), fit.error.end(), 0.0F);
  }

  // For the others: the best factors under each of a few block scales, and of those the best for each block.
  float choose_factors(Blocks blocks) const {
    Guess guess = first_guess();
    std::array<float, Blocks::extent> errors;
    errors.fill(std::numeric_limits<float>::infinity());
    for (int attempt = 0; attempt < tuning_.block_scales; ++attempt) {
      std::array<Block, Blocks::extent> candidates{};
      for (size_t i = 0; i < blocks.size(); ++i) {
        set_block_scales(candidates[i], i * kGroups, tuning_.first + attempt * tuning_.step, guess);
      }
      const Fit fit = search_scales(tile_, levels_, storable(), tuning_.window, guess);
      for (size_t i = 0; i < blocks.size(); ++i) {
        const float error = std::accumulate(&fit.error[i * kGroups], &fit.error[i * kGroups] + kGroups, 0.0F);
        if (error >= errors[i]) continue;
        errors[i] = error;
        blocks[i] = candidates[i];
        for (int group = 0; group < kGroups; ++group) {
          F::set_factor(blocks[i], group, fit.factor[i * kGroups + group]);
          if constexpr (HasOffsets<F>) F::offset_field(blocks[i], group).set(fit.offset_factor[i * kGroups + group]);
        }
      }
    }
    return std::accumulate(errors.begin(), errors.end(), 0.0F);
  }

  void write_codes(Blocks blocks) const {
    Lanes scales;
    Lanes offsets{};
    for (int lane = 0; lane < kLanes; ++lane) {
      scales[lane] =
          F::scale(blocks[lane / kGroups], lane % kGroups, Header{});  // The tile is divided by the header's.
      if constexpr (HasOffsets<F>) offsets[lane] = F::offset(blocks[lane / kGroups], lane % kGroups);
    }
    const Ranks ranks = round_tile(tile_, levels_, scales, offsets);
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      Block& block = blocks[lane / kGroups];
      const unsigned group = lane % kGroups;
      if constexpr (CodebookFormat<F>) {
        for (int i = 0; i < 4; ++i)
          F::set_vector(block, 4 * group + i, ranks[i][lane], even_signs(lane, i, ranks[i][lane]));
      } else {
#pragma GCC unroll 16
        for (unsigned i = 0; i < F::kGroup; ++i) F::set_code(block, group * F::kGroup + i, codes_[ranks[i][lane]]);
      }
    }
  }

  // The signs of a vector's weights, with the one that matters least flipped if an odd number are negative.
  int even_signs(int lane, int vector, int row) const {
    unsigned signs = 0;
    std::array<float, 8> products;
    for (int i = 0; i < 8; ++i) {
      const float weight = tile_.weights[8 * vector + i][lane];
      signs |= unsigned{std::signbit(weight)} << i;
      products[i] = std::abs(weight) * kGqh2Codebook[row][i];
    }
    return signs ^ std::popcount(signs) % 2 << (std::ranges::min_element(products) - products.begin());
  }

  Header header_;
  Tuning tuning_ = tuning(F::kFormat);
  Levels levels_;
  std::vector<int> codes_;  // The code of each of `levels_.values`.
  Tile tile_;
};

}  // namespace nibble
