// ggml's stock block formats.
#pragma once

#include <bit>
#include <cstdint>

#include "formats/grouped.h"

namespace nibble {

struct Q4_0 : Grouped<Q4_0> {
  static constexpr int kWeights = 32, kGroup = 32, kBits = 4, kZero = 8;
  static constexpr FormatInfo kInfo{Format::kQ4_0, "q4_0", 2, kWeights, 18};
  struct Block {
    Half d;
    uint8_t codes[16];
  };

  NIBBLE_HOST_DEVICE static constexpr auto code_field(auto& block, int i) { return striped<4, 16>(block.codes, i); }
};

struct Q4_1 : Grouped<Q4_1> {
  static constexpr int kWeights = 32, kGroup = 32, kBits = 4, kZero = 0;
  static constexpr FormatInfo kInfo{Format::kQ4_1, "q4_1", 3, kWeights, 20};
  struct Block {
    Half d;
    Half dmin;
    uint8_t codes[16];
  };

  NIBBLE_HOST_DEVICE static constexpr auto code_field(auto& block, int i) { return striped<4, 16>(block.codes, i); }
};

template <typename F>
struct Q5 : Grouped<F> {
  static constexpr int kWeights = 32, kGroup = 32, kBits = 5;

  NIBBLE_HOST_DEVICE static constexpr auto code_field(auto& block, int i) {
    return join(striped<4, 16>(block.low, i), consecutive<1>(block.high, i));
  }
};

struct Q5_0 : Q5<Q5_0> {
  static constexpr int kZero = 16;
  static constexpr FormatInfo kInfo{Format::kQ5_0, "q5_0", 6, kWeights, 22};
  struct Block {
    Half d;
    uint8_t high[4];
    uint8_t low[16];
  };
};

struct Q5_1 : Q5<Q5_1> {
  static constexpr int kZero = 0;
  static constexpr FormatInfo kInfo{Format::kQ5_1, "q5_1", 7, kWeights, 24};
  struct Block {
    Half d;
    Half dmin;
    uint8_t high[4];
    uint8_t low[16];
  };
};

struct Q8_0 : Grouped<Q8_0> {
  static constexpr int kWeights = 32, kGroup = 32, kBits = 8, kZero = 128;
  static constexpr FormatInfo kInfo{Format::kQ8_0, "q8_0", 8, kWeights, 34};
  struct Block {
    Half d;
    int8_t levels[32];
  };

  NIBBLE_HOST_DEVICE static constexpr int code(const Block& block, int i) { return block.levels[i] + kZero; }
  static void set_code(Block& block, int i, int code) { block.levels[i] = code - kZero; }
};

struct Q2K : Grouped<Q2K> {
  static constexpr int kWeights = 256, kGroup = 16, kBits = 2, kZero = 0, kMinFactor = 0, kMaxFactor = 15;
  static constexpr FormatInfo kInfo{Format::kQ2K, "q2_k", 10, kWeights, 84};
  struct Block {
    uint8_t factors[16];
    uint8_t codes[64];
    Half d;
    Half dmin;
  };

  NIBBLE_HOST_DEVICE static constexpr auto code_field(auto& block, int i) { return striped<2, 32>(block.codes, i); }
  NIBBLE_HOST_DEVICE static constexpr auto factor_field(auto& block, int group) {
    return field(block.factors[group], 0, 4);
  }
  NIBBLE_HOST_DEVICE static constexpr auto offset_field(auto& block, int group) {
    return field(block.factors[group], 4, 4);
  }
};

struct Q3K : Grouped<Q3K> {
  static constexpr int kWeights = 256, kGroup = 16, kBits = 3, kZero = 4, kMinFactor = -32, kMaxFactor = 31;
  static constexpr FormatInfo kInfo{Format::kQ3K, "q3_k", 11, kWeights, 110};
  struct Block {
    uint8_t high[32];
    uint8_t low[64];
    uint8_t factors_low[8];
    uint8_t factors_high[4];
    Half d;
  };

  NIBBLE_HOST_DEVICE static constexpr auto code_field(auto& block, int i) {
    return join(striped<2, 32>(block.low, i), striped<1, 32>(block.high, i));
  }
  NIBBLE_HOST_DEVICE static constexpr auto factor_field(auto& block, int group) {
    return join(striped<4, 8>(block.factors_low, group), striped<2, 4>(block.factors_high, group));
  }
};

// Q4_K and Q5_K keep eight factors and eight offset factors, of six bits each, in twelve bytes. Those of groups 0 to 3
// are the low bits of bytes 0 to 7. Those of groups 4 to 7 are a nibble of bytes 8 to 11 and the spare bits of the
// rest.
template <typename F>
struct SixBitFactors : Grouped<F> {
  static constexpr int kWeights = 256, kGroup = 32, kZero = 0, kMinFactor = 0, kMaxFactor = 63;

  NIBBLE_HOST_DEVICE static constexpr auto factor_field(auto& block, int group) { return six_bits(block, group, 0); }
  NIBBLE_HOST_DEVICE static constexpr auto offset_field(auto& block, int group) { return six_bits(block, group, 4); }

 private:
  NIBBLE_HOST_DEVICE static constexpr auto six_bits(auto& block, int group, int first) {
    auto& byte = block.factors[first + group % 4];
    return group < 4 ? join(field(byte, 0, 4), field(byte, 4, 2))
                     : join(field(block.factors[4 + group], first, 4), field(byte, 6, 2));
  }
};

struct Q4K : SixBitFactors<Q4K> {
  static constexpr int kBits = 4;
  static constexpr FormatInfo kInfo{Format::kQ4K, "q4_k", 12, kWeights, 144};
  struct Block {
    Half d;
    Half dmin;
    uint8_t factors[12];
    uint8_t codes[128];
  };

  NIBBLE_HOST_DEVICE static constexpr auto code_field(auto& block, int i) { return striped<4, 32>(block.codes, i); }
};

struct Q5K : SixBitFactors<Q5K> {
  static constexpr int kBits = 5;
  static constexpr FormatInfo kInfo{Format::kQ5K, "q5_k", 13, kWeights, 176};
  struct Block {
    Half d;
    Half dmin;
    uint8_t factors[12];
    uint8_t high[32];
    uint8_t low[128];
  };

  NIBBLE_HOST_DEVICE static constexpr auto code_field(auto& block, int i) {
    return join(striped<4, 32>(block.low, i), striped<1, 32>(block.high, i));
  }
};

struct Q6K : Grouped<Q6K> {
  static constexpr int kWeights = 256, kGroup = 16, kBits = 6, kZero = 32, kMinFactor = -128, kMaxFactor = 127;
  static constexpr FormatInfo kInfo{Format::kQ6K, "q6_k", 14, kWeights, 210};
  struct Block {
    uint8_t low[128];
    uint8_t high[64];
    int8_t factors[16];
    Half d;
  };

  NIBBLE_HOST_DEVICE static constexpr auto code_field(auto& block, int i) {
    return join(striped<4, 64>(block.low, i), striped<2, 32>(block.high, i));
  }
  NIBBLE_HOST_DEVICE static constexpr int factor(const Block& block, int group) { return block.factors[group]; }
  static void set_factor(Block& block, int group, int factor) { block.factors[group] = factor; }
};

template <typename F>
struct Iq4 : Grouped<F> {
  static constexpr int kGroup = 32, kBits = 4;
  static constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

  NIBBLE_HOST_DEVICE static constexpr auto code_field(auto& block, int i) { return striped<4, 16>(block.codes, i); }
  static constexpr float level(int code, const Header& /*header*/) { return kLevels[code]; }
};

struct Iq4Nl : Iq4<Iq4Nl> {
  static constexpr int kWeights = 32;
  static constexpr FormatInfo kInfo{Format::kIq4Nl, "iq4_nl", 20, kWeights, 18};
  using Block = Q4_0::Block;
};

struct Iq4Xs : Iq4<Iq4Xs> {
  static constexpr int kWeights = 256, kMinFactor = -32, kMaxFactor = 31;
  static constexpr FormatInfo kInfo{Format::kIq4Xs, "iq4_xs", 23, kWeights, 136};
  struct Block {
    Half d;
    uint8_t factors_high[2];
    uint8_t factors_low[4];
    uint8_t codes[128];
  };

  NIBBLE_HOST_DEVICE static constexpr auto factor_field(auto& block, int group) {
    return join(consecutive<4>(block.factors_low, group), consecutive<2>(block.factors_high, group));
  }
};

// MXFP4's E8M0 scale, halved as ggml reads it: 2^(bits - 128), with no NaN.
struct PowerOfTwo {
  uint8_t bits;

  NIBBLE_HOST_DEVICE constexpr float value() const {
    return std::bit_cast<float>(bits < 2 ? 1U << (21 + bits) : (bits - 1U) << 23);
  }
};

struct Mxfp4 : Grouped<Mxfp4> {
  static constexpr int kWeights = 32, kGroup = 32, kBits = 4;
  static constexpr FormatInfo kInfo{Format::kMxfp4, "mxfp4", 39, kWeights, 17};
  static constexpr int8_t kLevels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};  // E2M1, doubled.
  struct Block {
    PowerOfTwo d;
    uint8_t codes[16];
  };

  NIBBLE_HOST_DEVICE static constexpr auto code_field(auto& block, int i) { return striped<4, 16>(block.codes, i); }
  static constexpr float level(int code, const Header& /*header*/) { return kLevels[code]; }
};

}  // namespace nibble
