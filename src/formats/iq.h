// ggml's codebook formats. A group's scale is its block's times an odd factor. No product is rounded in float32, so
// any order gives the same bits.
#pragma once

#include <array>
#include <cstdint>

#include "formats/codebook.h"

namespace nibble {

extern const std::array<uint8_t, 256 * 8> kIq2XxsCodebook;
extern const std::array<uint8_t, 512 * 8> kIq2XsCodebook;
extern const std::array<uint8_t, 1024 * 8> kIq2SCodebook;
extern const std::array<uint8_t, 256 * 4> kIq3XxsCodebook;
extern const std::array<uint8_t, 512 * 4> kIq3SCodebook;

// F supplies half_factor(block, group): the four bits that are stored.
template <typename F>
struct Iq : Codebook<F> {
  static constexpr int kMinFactor = 1, kMaxFactor = 31;

  NIBBLE_HOST_DEVICE static constexpr int factor(const auto& block, int group) {
    return 2 * F::half_factor(block, group) + 1;
  }
  NIBBLE_HOST_DEVICE static constexpr float scale(const auto& block, int group, const Header& /*header*/) {
    return block.d.value() * factor(block, group);
  }

 protected:
  NIBBLE_HOST_DEVICE static constexpr int with_parity(int seven_signs) {
    return seven_signs | parity(seven_signs) << 7;
  }
};

struct Iq2Xxs : Iq<Iq2Xxs> {
  static constexpr int kGroup = 32, kVector = 8, kRows = 256;
  static constexpr float kUnit = 0.125;
  static constexpr FormatInfo kInfo{Format::kIq2Xxs, "iq2_xxs", 16, kWeights, 66};
  using Block = TwoBitBlock;

  static const uint8_t* codebook() { return kIq2XxsCodebook.data(); }
  NIBBLE_HOST_DEVICE static constexpr int index(const Block& block, int vector) {
    return block.groups[vector / 4].indices[vector % 4];
  }
  NIBBLE_HOST_DEVICE static constexpr int signs(const Block& block, int octet) {
    return with_parity(block.groups[octet / 4].signs.seven_signs(octet % 4));
  }
  NIBBLE_HOST_DEVICE static constexpr int half_factor(const Block& block, int group) {
    return block.groups[group].signs.factor();
  }

  static void set_factor(Block& block, int group, int factor) { block.groups[group].signs.set_factor(factor / 2); }
  static void set_vector(Block& block, int vector, int index, unsigned signs) {
    block.groups[vector / 4].indices[vector % 4] = index;
    block.groups[vector / 4].signs.set_seven_signs(vector % 4, bits(signs, 0, 7));
  }
};

struct Iq2Xs : Iq<Iq2Xs> {
  static constexpr int kGroup = 16, kVector = 8, kRows = 512;
  static constexpr float kUnit = 0.125;
  static constexpr FormatInfo kInfo{Format::kIq2Xs, "iq2_xs", 17, kWeights, 74};
  struct Block {
    Half d;
    uint8_t vectors[32][2];  // Nine bits of index, then seven signs.
    uint8_t factors[8];
  };

  static const uint8_t* codebook() { return kIq2XsCodebook.data(); }
  NIBBLE_HOST_DEVICE static constexpr int index(const Block& block, int vector) {
    return block.vectors[vector][0] | bits(block.vectors[vector][1], 0, 1) << 8;
  }
  NIBBLE_HOST_DEVICE static constexpr int signs(const Block& block, int octet) {
    return with_parity(block.vectors[octet][1] >> 1);
  }
  NIBBLE_HOST_DEVICE static constexpr int half_factor(const Block& block, int group) {
    return consecutive<4>(block.factors, group).get();
  }

  static void set_factor(Block& block, int group, int factor) { consecutive<4>(block.factors, group).set(factor / 2); }
  static void set_vector(Block& block, int vector, int index, unsigned signs) {
    block.vectors[vector][0] = index;
    block.vectors[vector][1] = signs << 1 | index >> 8;
  }
};

struct Iq3Xxs : Iq<Iq3Xxs> {
  static constexpr int kGroup = 32, kVector = 4, kRows = 256;
  static constexpr float kUnit = 0.25;
  static constexpr FormatInfo kInfo{Format::kIq3Xxs, "iq3_xxs", 18, kWeights, 98};
  struct Block {
    Half d;
    uint8_t indices[64];
    SignWord groups[8];
  };

  static const uint8_t* codebook() { return kIq3XxsCodebook.data(); }
  NIBBLE_HOST_DEVICE static constexpr int index(const Block& block, int vector) { return block.indices[vector]; }
  NIBBLE_HOST_DEVICE static constexpr int signs(const Block& block, int octet) {
    return with_parity(block.groups[octet / 4].seven_signs(octet % 4));
  }
  NIBBLE_HOST_DEVICE static constexpr int half_factor(const Block& block, int group) {
    return block.groups[group].factor();
  }
};

// IQ2_S and IQ3_S store all eight signs, and the bits of each index above its low byte apart.
template <typename F>
struct IqS : Iq<F> {
  static constexpr bool kEvenSigns = false;

  NIBBLE_HOST_DEVICE static constexpr int index(const auto& block, int vector) {
    return block.low[vector] | consecutive<F::kRows / 512>(block.high, vector).get() << 8;
  }
  NIBBLE_HOST_DEVICE static constexpr int signs(const auto& block, int octet) { return block.signs[octet]; }
  NIBBLE_HOST_DEVICE static constexpr int half_factor(const auto& block, int group) {
    return consecutive<4>(block.factors, group).get();
  }
};

struct Iq2S : IqS<Iq2S> {
  static constexpr int kGroup = 16, kVector = 8, kRows = 1024;
  static constexpr float kUnit = 0.125;
  static constexpr FormatInfo kInfo{Format::kIq2S, "iq2_s", 22, kWeights, 82};
  struct Block {
    Half d;
    uint8_t low[32];
    uint8_t signs[32];
    uint8_t high[8];
    uint8_t factors[8];
  };

  static const uint8_t* codebook() { return kIq2SCodebook.data(); }

  static void set_factor(Block& block, int group, int factor) { consecutive<4>(block.factors, group).set(factor / 2); }
  static void set_vector(Block& block, int vector, int index, unsigned signs) {
    block.low[vector] = index;
    consecutive<2>(block.high, vector).set(index >> 8);
    block.signs[vector] = signs;
  }
};

struct Iq3S : IqS<Iq3S> {
  static constexpr int kGroup = 32, kVector = 4, kRows = 512;
  static constexpr float kUnit = 1;
  static constexpr FormatInfo kInfo{Format::kIq3S, "iq3_s", 21, kWeights, 110};
  struct Block {
    Half d;
    uint8_t low[64];
    uint8_t high[8];
    uint8_t signs[32];
    uint8_t factors[4];
  };

  static const uint8_t* codebook() { return kIq3SCodebook.data(); }
};

}  // namespace nibble
