// What the plain encoder and the one with error feedback share: turning a tile of sixteen groups into parts of blocks.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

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
    case Format::kGqh2C: return {1.08, {3}, 2, 1.0, 0.1};
    case Format::kIq2Xxs:
    case Format::kIq2Xs:
    case Format::kIq2S: return {0.93, {4}, 1, 1.03};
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
concept HasVectorSetter = requires {
  &F::set_vector;
};

template <typename F>
constexpr bool kEncodable = CodebookFormat<F> ? HasVectorSetter<F>
                                              : F::kFormat != Format::kMxfp4 && (HasFactors<F> || !HasOffsets<F>);

template <typename F>
class TileEncoder {
 protected:
  using Block = typename F::Block;
  static constexpr int kGroups = F::kWeights / F::kGroup;

  // The group that a lane of the tile holds.
  struct Place {
    Block* block;
    int group;
  };
  using Places = std::array<Place, kLanes>;

  // The largest scale and offset that the groups of a block are guessed to need.
  struct Needs {
    float scale = 0;
    float offset = 0;
  };

  struct Rounded {
    Lanes scales;  // These two are in units of the header's scale, as the tile is.
    Lanes offsets{};
    Ranks ranks;
  };

  explicit TileEncoder(const Header& header) {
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
    } else if constexpr (CodebookFormat<F>) {
      static_assert(F::kVector == kVectorWeights);
      for (int i = 0; i < F::kVector; ++i) {
        for (int row = 0; row < F::kRows; ++row)
          levels_.values.push_back(F::codebook()[row * F::kVector + i] * F::kUnit);
      }
      levels_.even_signs = F::kEvenSigns;
    }
    top_level_ = std::ranges::max(levels_.values);
  }

  // The scale under which the levels just span a group. `least` is at most 0.
  float reaching_scale(float least, float most) const {
    const float extreme = most > -least ? most : least;
    if (HasOffsets<F>) return (most - least) / top_level_;
    if (storable().least >= 0) return std::abs(extreme) / top_level_;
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

  void include(const Guess& guess, int lane, Needs& needs) const {
    needs.scale = std::max(needs.scale, std::abs(guess.scale[lane]));
    if constexpr (HasOffsets<F>) {
      needs.offset = std::max(needs.offset, guess.scale[lane] * top_level_ / 2 - guess.middle[lane]);
    }
  }

  // Sets any `d` and `dmin` that the block's groups share, as this attempt of the tuning has them.
  void set_block_scales(const Needs& needs, int attempt, Block& block) const {
    const float stretch = tuning_.first + attempt * tuning_.step;
    if constexpr (HasFactors<F>) block.d = block_scale(stretch * needs.scale / (kRatios ? 1 : F::kMaxFactor));
    if constexpr (HasOffsets<F>) block.dmin = block_scale(stretch * needs.offset / F::kMaxFactor);
  }

  // Searches each group's scale, under those that its block has, and writes it. Returns the errors.
  Lanes choose_scales(Guess guess, const Places& places) const {
    for (int lane = 0; const auto& [block, group] : places) {
      if constexpr (HasFactors<F>) guess.unit[lane] = std::max(block->d.value(), kTiny) / (kRatios ? F::kMaxFactor : 1);
      if constexpr (HasOffsets<F>) guess.offset_unit[lane] = block->dmin.value();
      ++lane;
    }
    const Fit fit = search_scales(tile_, levels_, storable(), tuning_.window, guess);
    for (int lane = 0; const auto& [block, group] : places) {
      if constexpr (HasFactors<F>) {
        F::set_factor(*block, group, fit.factor[lane]);
      } else if constexpr (kGroups == 1) {
        block->d = Scale::from(fit.factor[lane]);
      } else {
        block->d[group] = Scale::from(fit.factor[lane]);
      }
      if constexpr (HasOffsets<F>) F::offset_field(*block, group).set(fit.offset_factor[lane]);
      ++lane;
    }
    return fit.error;
  }

  Rounded write_codes(const Places& places) const {
    Rounded rounded;
    for (int lane = 0; const auto& [block, group] : places) {
      rounded.scales[lane] = F::scale(*block, group, Header{});
      if constexpr (HasOffsets<F>) rounded.offsets[lane] = F::offset(*block, group);
      ++lane;
    }
    const Ranks& ranks = rounded.ranks = round_tile(tile_, levels_, rounded.scales, rounded.offsets);
    for (int lane = 0; lane < kLanes; ++lane) {
      Block& block = *places[lane].block;
      const unsigned group = places[lane].group % unsigned{kGroups};
      if constexpr (CodebookFormat<F>) {
        constexpr int kVectors = F::kGroup / F::kVector;
        for (int i = 0; i < kVectors; ++i) {
          F::set_vector(block, kVectors * group + i, ranks[i][lane], signs_of(lane, i, ranks[i][lane]));
        }
      } else {
#pragma GCC unroll 16
        for (unsigned i = 0; i < F::kGroup; ++i) F::set_code(block, group * F::kGroup + i, codes_[ranks[i][lane]]);
      }
    }
    return rounded;
  }

  Tuning tuning_ = tuning(F::kFormat);
  Levels levels_;
  Tile tile_;

 private:
  static constexpr bool kRatios = HasGrids<F> || F::kFormat == Format::kGqh2C;
  static constexpr bool kOddFactors = CodebookFormat<F> && !kRatios;
  static constexpr float kTiny = 1e-12F;  // Below any scale but zero, for which it stands in a division.
  using Scale = std::remove_extent_t<decltype(Block::d)>;

  static constexpr Storable storable() {
    if constexpr (kOddFactors) return {.least = F::kMinFactor, .most = F::kMaxFactor, .spacing = 2, .origin = 1};
    if constexpr (HasFactors<F>) return {F::kMinFactor, F::kMaxFactor};
    if (std::is_same_v<Scale, E4m3>) return {0, E4m3::kMax, 3, 0x1p-9};
    return {F::kFormat == Format::kQ8_0 ? 0 : -Half::kMax, Half::kMax, 10, 0x1p-24};
  }

  // Rounded up so that a coarse subnormal does not clip its block. It is zero only where no factor can be.
  static Scale block_scale(float wanted) {
    Scale scale = Scale::from(std::min(wanted, Scale::kMax));
    if (kOddFactors && scale.bits == 0) return scale;
    if (scale.bits == 0 || scale.value() < std::min(wanted, Scale::kMax)) ++scale.bits;
    return scale;
  }

  // The signs of a vector's weights, with the one that matters least flipped if their number must be even and is not.
  int signs_of(int lane, int vector, int row) const {
    unsigned signs = 0;
    std::array<float, 8> products;
    for (int i = 0; i < 8; ++i) {
      const float weight = tile_.weights[8 * vector + i][lane];
      signs |= unsigned{std::signbit(weight)} << i;
      const float importance = tile_.metric ? tile_.metric.importance[8 * vector + i] : 1;
      products[i] = std::abs(weight) * importance * levels_.values[i * F::kRows + row];
    }
    if (!F::kEvenSigns) return signs;
    return signs ^ std::popcount(signs) % 2 << (std::ranges::min_element(products) - products.begin());
  }

  float top_level_;
  std::vector<int> codes_;  // The code of each of `levels_.values`.
};

}  // namespace nibble
