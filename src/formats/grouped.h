// What the grouped formats share. In each, a weight is the level of its code times the scale of its group, less the
// group's offset if there is one. A format says once where its fields lie; reading and writing both follow from that.
#pragma once

#include <cstdint>

#include "core/math.h"
#include "core/small_floats.h"
#include "formats/format.h"

namespace nibble {

// `count` bits of one byte, from bit `first`.
template <typename Byte>
struct Field {
  Byte& byte;
  int first;
  int count;

  NIBBLE_HOST_DEVICE constexpr int get() const { return bits(byte, first, count); }
  constexpr void set(int value) const { byte ^= (get() ^ bits(value, 0, count)) << first; }
};

template <typename Byte>
struct SplitField {
  Field<Byte> low;
  Field<Byte> high;

  NIBBLE_HOST_DEVICE constexpr int get() const { return low.get() | high.get() << low.count; }
  constexpr void set(int value) const {
    low.set(value);
    high.set(value >> low.count);
  }
};

template <typename Byte>
NIBBLE_HOST_DEVICE constexpr Field<Byte> field(Byte& byte, int first, int count) {
  return {byte, first, count};
}

template <typename Byte>
NIBBLE_HOST_DEVICE constexpr SplitField<Byte> join(Field<Byte> low, Field<Byte> high) {
  return {low, high};
}

// Element `index` of an array of kCount-bit values that fill each byte from its low end.
template <int kCount, typename Byte>
NIBBLE_HOST_DEVICE constexpr Field<Byte> consecutive(Byte* bytes, unsigned index) {
  return field(bytes[index / (8 / kCount)], index % (8 / kCount) * kCount, kCount);
}

// The same in ggml's order: kLanes elements take the lowest bits of kLanes bytes, the next kLanes take the bits above,
// and so on until those bytes are full.
template <int kCount, int kLanes, typename Byte>
NIBBLE_HOST_DEVICE constexpr Field<Byte> striped(Byte* bytes, unsigned index) {
  const unsigned stripe = index / kLanes;
  return field(bytes[stripe / (8 / kCount) * kLanes + index % kLanes], stripe % (8 / kCount) * kCount, kCount);
}

// Has kBits, kGroup, code(block, i), level(code, header), scale(block, group, header) and block.d.
template <typename F>
concept GroupedFormat = requires {
  F::kBits;
};

// Has factor(block, group), an integer from kMinFactor to kMaxFactor by which the group multiplies block.d.
template <typename F>
concept HasFactors = requires {
  F::kMaxFactor;
};

// Has offset(block, group), which is block.dmin times offset_factor(block, group), or without factors -block.dmin.
template <typename F>
concept HasOffsets = requires(typename F::Block block) {
  block.dmin;
};

// The level of a code is code - kZero.
template <typename F>
concept HasIntegerLevels = requires {
  F::kZero;
};

// The base of a grouped format F, which supplies code_field, and factor_field and offset_field if it has those.
// F hides the members that do not fit it.
template <typename F>
struct Grouped {
  static constexpr Format kFormat = F::kInfo.format;

  // From 0 to 2^kBits - 1.
  NIBBLE_HOST_DEVICE static constexpr int code(const auto& block, int i) { return F::code_field(block, i).get(); }
  NIBBLE_HOST_DEVICE static constexpr int factor(const auto& block, int group) {
    return F::factor_field(block, group).get() + F::kMinFactor;
  }
  NIBBLE_HOST_DEVICE static constexpr int offset_factor(const auto& block, int group) {
    return F::offset_field(block, group).get();
  }

  static void set_code(auto& block, int i, int code) { F::code_field(block, i).set(code); }
  static void set_factor(auto& block, int group, int factor) {
    F::factor_field(block, group).set(factor - F::kMinFactor);
  }

  NIBBLE_HOST_DEVICE static constexpr float level(int code, const Header& /*header*/) { return code - F::kZero; }
  NIBBLE_HOST_DEVICE static constexpr float scale(const auto& block, int group, const Header& /*header*/) {
    if constexpr (HasFactors<F>) {
      return block.d.value() * F::factor(block, group);
    } else {
      return block.d.value();
    }
  }
  NIBBLE_HOST_DEVICE static constexpr float offset(const auto& block, int group) {
    if constexpr (HasOffsets<F> && HasFactors<F>) {
      return block.dmin.value() * offset_factor(block, group);
    } else if constexpr (HasOffsets<F>) {
      return -block.dmin.value();
    } else {
      return 0;
    }
  }

  static float decode(const auto& block, int i, const Header& header) {
    return F::level(F::code(block, i), header) * F::scale(block, i / F::kGroup, header) - offset(block, i / F::kGroup);
  }
};

}  // namespace nibble
