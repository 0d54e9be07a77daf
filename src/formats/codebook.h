// What the codebook formats share. In each, a vector of four or eight weights is a row of magnitudes from a fixed
// codebook, each with a sign of its own, times the scale of its group.
#pragma once

#include <cstdint>

#include "formats/grouped.h"

namespace nibble {

// Has kGroup, factor(block, group), scale(block, group, header) and block.d, like a grouped format, and also
//   codebook()             kRows rows of kVector magnitudes, from 1 to 63 in units of kUnit
//   index(block, vector)   the row of weights kVector · vector and on
//   signs(block, octet)    a byte whose bit e negates weight 8 · octet + e
// One that can be encoded has set_factor(block, group, factor) and set_vector(block, vector, index, signs), which fill
// in a zeroed block.
template <typename F>
concept CodebookFormat = requires {
  F::kVector;
};

// 1 if an odd number of seven bits are set. Most codebook formats store seven signs, and negate an even number.
NIBBLE_HOST_DEVICE constexpr int parity(int seven) { return bits(0x6996, (seven ^ seven >> 4) & 15, 1); }

#pragma pack(push, 1)
// The signs and the factor of 32 weights.
struct SignWord {
  uint32_t word;

  NIBBLE_HOST_DEVICE constexpr int seven_signs(int octet) const { return bits(word, 7 * octet, 7); }
  NIBBLE_HOST_DEVICE constexpr int factor() const { return bits(word, 28, 4); }
  void set_seven_signs(int octet, unsigned signs) { word |= signs << 7 * octet; }
  void set_factor(unsigned factor) { word |= factor << 28; }
};
#pragma pack(pop)

// The block of GQH2_C and IQ2_XXS.
struct TwoBitBlock {
  struct Group {
    uint8_t indices[4];
    SignWord signs;
  };

  Half d;
  Group groups[8];
};

// The base of a codebook format F.
template <typename F>
struct Codebook {
  static constexpr Format kFormat = F::kInfo.format;
  static constexpr int kWeights = 256;
  static constexpr bool kEvenSigns = true;  // Whether only an even number of each eight weights can be negative.

  // In units of kUnit.
  static int signed_magnitude(const auto& block, int i) {
    const int magnitude = F::codebook()[F::index(block, i / F::kVector) * F::kVector + i % F::kVector];
    return bits(F::signs(block, i / 8), i % 8, 1) ? -magnitude : magnitude;
  }
  static float decode(const auto& block, int i, const Header& header) {
    return static_cast<float>(signed_magnitude(block, i)) * F::kUnit * F::scale(block, i / F::kGroup, header);
  }
};

}  // namespace nibble
