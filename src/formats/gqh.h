// The Geo-Quant Hierarchical formats. A group's scale is its block's scale times a ratio, which is factor / 15. Every
// product is rounded to float32 in the order written here; any other order changes bits.
#pragma once

#include <cstdint>

#include "formats/codebook.h"
#include "formats/grouped.h"

namespace nibble {

constexpr int kGqhGrids = 12;
extern const float kGqh4Magnitudes[kGqhGrids][8];  // Ascending to 1. GQH3 has every second one.
extern const float kGqh2InnerMagnitudes[kGqhGrids];
extern const uint8_t kGqh2Codebook[256][8];  // Magnitudes in 64ths, from 3 to 63.

// A true division: multiplying by 1/15 rounds six of the sixteen ratios differently.
NIBBLE_HOST_DEVICE constexpr float gqh_ratio(int factor) { return static_cast<float>(factor) / 15; }

// GQH4, GQH3 and GQH2_H, whose header holds a scale and a grid code. Levels ascend from -1 to 1, are symmetric and
// leave out zero.
template <typename F>
struct Gqh : Grouped<F> {
  static constexpr int kWeights = 256, kGroup = 16, kMinFactor = 0, kMaxFactor = 15;
  static constexpr int kGrids = kGqhGrids;

  NIBBLE_HOST_DEVICE static constexpr auto factor_field(auto& block, int group) {
    return consecutive<4>(block.factors, group);
  }
  static float level(int code, const Header& header) {
    constexpr int kHalf = 1 << (F::kBits - 1);
    return code < kHalf ? -F::magnitude(kHalf - 1 - code, header.grid) : F::magnitude(code - kHalf, header.grid);
  }
  NIBBLE_HOST_DEVICE static constexpr float scale(const auto& block, int group, const Header& header) {
    return block.d.value() * header.scale * gqh_ratio(F::factor(block, group));
  }
};

// GQH4, GQH3 or GQH2_H.
template <typename F>
concept HasGrids = requires {
  F::kGrids;
};

struct Gqh4 : Gqh<Gqh4> {
  static constexpr int kBits = 4;
  static constexpr FormatInfo kInfo{Format::kGqh4, "gqh4", 111, kWeights, 137};
  struct Block {
    E4m3 d;
    uint8_t factors[8];
    uint8_t codes[128];
  };

  NIBBLE_HOST_DEVICE static constexpr auto code_field(auto& block, int i) { return consecutive<4>(block.codes, i); }
  static float magnitude(int rank, int grid) { return kGqh4Magnitudes[grid][rank]; }
};

struct Gqh3 : Gqh<Gqh3> {
  static constexpr int kBits = 3;
  static constexpr FormatInfo kInfo{Format::kGqh3, "gqh3", 108, kWeights, 105};
  struct Block {
    E4m3 d;
    uint8_t factors[8];
    uint8_t low[64];
    uint8_t high[32];
  };

  NIBBLE_HOST_DEVICE static constexpr auto code_field(auto& block, int i) {
    return join(consecutive<2>(block.low, i), consecutive<1>(block.high, i));
  }
  static float magnitude(int rank, int grid) { return kGqh4Magnitudes[grid][2 * rank + 1]; }
};

struct Gqh2H : Gqh<Gqh2H> {
  static constexpr int kBits = 2;
  static constexpr FormatInfo kInfo{Format::kGqh2H, "gqh2_h", 109, kWeights, 73};
  struct Block {
    E4m3 d;
    uint8_t factors[8];
    uint8_t codes[64];
  };

  NIBBLE_HOST_DEVICE static constexpr auto code_field(auto& block, int i) { return consecutive<2>(block.codes, i); }
  static float magnitude(int rank, int grid) { return rank == 0 ? kGqh2InnerMagnitudes[grid] : 1; }
};

// Each eight weights are a row of the codebook with an even number of them negated. It has no header.
struct Gqh2C : Codebook<Gqh2C> {
  static constexpr int kGroup = 32, kVector = 8, kRows = 256, kMinFactor = 0, kMaxFactor = 15;
  static constexpr float kUnit = 1.0F / 64;
  static constexpr FormatInfo kInfo{Format::kGqh2C, "gqh2_c", 110, kWeights, 66};
  using Block = TwoBitBlock;

  static const uint8_t* codebook() { return reinterpret_cast<const uint8_t*>(kGqh2Codebook); }
  NIBBLE_HOST_DEVICE static constexpr int index(const Block& block, int vector) {
    return block.groups[vector / 4].indices[vector % 4];
  }
  // Bit 0 is not stored: it is the parity of the others.
  NIBBLE_HOST_DEVICE static constexpr int signs(const Block& block, int octet) {
    const int stored = block.groups[octet / 4].signs.seven_signs(octet % 4);
    return stored << 1 | parity(stored);
  }
  NIBBLE_HOST_DEVICE static constexpr int factor(const Block& block, int group) {
    return block.groups[group].signs.factor();
  }
  NIBBLE_HOST_DEVICE static constexpr float scale(const Block& block, int group, const Header& /*header*/) {
    return block.d.value() * gqh_ratio(factor(block, group));
  }

  static void set_factor(Block& block, int group, int factor) { block.groups[group].signs.set_factor(factor); }
  static void set_vector(Block& block, int vector, int index, unsigned signs) {
    block.groups[vector / 4].indices[vector % 4] = index;
    block.groups[vector / 4].signs.set_seven_signs(vector % 4, signs >> 1);
  }
};

}  // namespace nibble
