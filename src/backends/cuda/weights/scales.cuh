// The ways in which a tile holds its scales. Each packs a lane's share and loads it. Then, slice after slice, `begin`
// readies the scales of the lane's two rows, which sit in the two halves of a register, and `apply` makes weights of
// a row's levels. All lanes take part.
#pragma once

#include <bit>
#include <type_traits>

#include "backends/cuda/weights/lane.cuh"

namespace nibble::cuda {

struct NoScales {
  static constexpr int kBytes = 0;

  __device__ static void pack(const auto& /*source*/, uint8_t* /*tile*/) {}
  __device__ void load(const uint8_t* /*tile*/, uint32_t /*lane*/) {}
  __device__ void begin(int /*slice*/) {}
  __device__ Pair apply(Pair levels, int /*row*/) const { return levels; }
};

// Where a weight is just its level times a scale.
struct Multiplier {
  Pair scale;

  __device__ Pair apply(Pair levels, int row) const { return __hmul2(levels, both(scale, row)); }
};

// GQH: an E4M3 number d times a factor of four bits, which is exact in bfloat16. Each quad has its rows' factors, a
// nibble for each slice, and then a byte for each row: the middle of the bfloat16 bits of |d| · 2^119. Masked where it
// lies, a factor reads as a subnormal number, so scales come out too small by kShortfall.
struct RatioScales : Multiplier {
  static constexpr int kBytes = 8 * 8 + 8 * 2;
  static constexpr float kShortfall = 0x1p14F;

  uint2 factors;
  Pair d[2];  // For the low and the high nibble of a byte.

  template <typename F>
  __device__ static void pack(const LaneSource<F>& source, uint8_t* tile) {
    for (int row = 0; row < 2; ++row) {
      const auto& block = source.block(row, 0);
      uint32_t nibbles = 0;
      for (int slice = 0; slice < kTileSlices && block.d.value() != 0; ++slice) {
        nibbles |= F::factor(block, source.group(slice * 16)) << 4 * slice;
      }
      uint16_t* halves = reinterpret_cast<uint16_t*>(tile) + quad_index() * 4 + row;
      halves[0] = nibbles, halves[2] = nibbles >> 16;
      tile[64 + quad_index() * 2 + row] = Bfloat16::from(block.d.value() * 0x1p119F).bits >> 4;
    }
  }
  __device__ void load(const uint8_t* tile, uint32_t lane) {
    factors = reinterpret_cast<const uint2*>(tile)[lane / 4];
    const uint32_t middles = __byte_perm(reinterpret_cast<const uint16_t*>(tile + 64)[lane / 4], 0, 0x4140);
    d[0] = as_pair(middles * 16 + 0x7000 * kEachHalf);
    d[1] = as_pair(middles * 16 + (0x7000 - (4 << 7)) * kEachHalf);
  }
  __device__ void begin(int slice) {
    const uint32_t word = (slice < 4 ? factors.x : factors.y) >> (slice % 4 / 2 * 8);
    scale = __hmul2(as_pair(word & (15 * kEachHalf) << slice % 2 * 4), d[slice % 2]);
  }
};

// NVFP4: an E4M3 byte for each slice. They are only shifted into place; the levels make up for kE4m3Shortfall.
struct E4m3Scales : Multiplier {
  static constexpr int kBytes = 8 * 16;

  uint4 bytes;

  __device__ static void pack(const LaneSource<Nvfp4>& source, uint8_t* tile) {
    for (int slice = 0; slice < kTileSlices; ++slice) {
      for (int row = 0; row < 2; ++row) {
        tile[quad_index() * 16 + slice / 2 * 4 + row * 2 + slice % 2] =
            source.block(row, slice * 16).d[source.group(slice * 16)].bits;
      }
    }
  }
  __device__ void load(const uint8_t* tile, uint32_t lane) { bytes = reinterpret_cast<const uint4*>(tile)[lane / 4]; }
  __device__ void begin(int slice) {
    const uint32_t words[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
    scale = as_pair((slice % 2 ? words[slice / 2] >> 4 : words[slice / 2] << 4) & 0x07f007f0);
  }
};

// MXFP4: a power of two for each two slices, which is the exponent of a bfloat16. That is twice the PowerOfTwo's value,
// except that the least of them, 2^-127, becomes zero.
struct PowerScales : Multiplier {
  static constexpr int kBytes = 8 * 8;

  uint2 bytes;

  __device__ static void pack(const LaneSource<Mxfp4>& source, uint8_t* tile) {
    for (int group = 0; group < 4; ++group) {
      for (int row = 0; row < 2; ++row) {
        tile[quad_index() * 8 + group / 2 * 4 + row * 2 + group % 2] = source.block(row, group * 32).d.bits;
      }
    }
  }
  __device__ void load(const uint8_t* tile, uint32_t lane) { bytes = reinterpret_cast<const uint2*>(tile)[lane / 4]; }
  __device__ void begin(int slice) {
    const uint32_t word = slice < 4 ? bytes.x : bytes.y;
    scale = as_pair((slice / 2 % 2 ? word >> 1 : word << 7) & 0x7f807f80);
  }
};

// Scales that take float32 arithmetic are worked out once: lane q of a quad does the groups of columns 32q to
// 32q + 31, and hands them round.
template <int kGroup>
struct QuadShare {
  static constexpr int kGroups = 32 / kGroup;

  __device__ static int col(int group) { return lane_index() % 4 * 32 + group * kGroup; }
  __device__ static constexpr bool starts_group(int slice) { return slice * 16 % kGroup == 0; }
  __device__ static Pair fetch(const uint32_t (&own)[kGroups], int slice) {
    return as_pair(__shfl_sync(kAllLanes, own[slice % kGroups], slice / 2, 4));
  }
};

// Whose float16 scales a lane reads: its quad's if factors tell the groups apart, and otherwise its own.
template <bool kFactors>
__device__ inline uint32_t half_index(uint32_t lane) {
  return kFactors ? lane / 4 : lane;
}

// A float16 for each group, or one for the tile's row and a signed byte for each group.
template <int kGroup, bool kFactors>
struct HalfScales : Multiplier {
  using Share = QuadShare<kGroup>;
  static constexpr int kHalfBytes = kFactors ? 8 * 4 : 32 * 4;
  static constexpr int kBytes = kHalfBytes + (kFactors ? 32 * 2 * Share::kGroups : 0);

  uint32_t own[Share::kGroups];

  template <typename F>
  __device__ static void pack(const LaneSource<F>& source, uint8_t* tile) {
    for (int row = 0; row < 2; ++row) {
      const auto& block = source.block(row, Share::col(0));
      reinterpret_cast<uint16_t*>(tile)[half_index<kFactors>(lane_index()) * 2 + row] = block.d.bits;
      if constexpr (kFactors) {
        for (int group = 0; group < Share::kGroups; ++group) {
          tile[kHalfBytes + (lane_index() * Share::kGroups + group) * 2 + row] =
              F::factor(block, source.group(Share::col(group)));
        }
      }
    }
  }
  __device__ void load(const uint8_t* tile, uint32_t lane) {
    const float2 d = unpack_f16(reinterpret_cast<const uint32_t*>(tile)[half_index<kFactors>(lane)]);
#pragma unroll
    for (int group = 0; group < Share::kGroups; ++group) {
      char2 factors = {1, 1};
      if constexpr (kFactors)
        factors = reinterpret_cast<const char2*>(tile + kHalfBytes)[lane * Share::kGroups + group];
      own[group] = pack_bf16(d.x * factors.x, d.y * factors.y);
    }
  }
  __device__ void begin(int slice) {
    if (Share::starts_group(slice)) scale = Share::fetch(own, slice);
  }
};

// The codebook formats: a float16 for the tile's row, and four bits for each group, which are the factor or, if kOdd,
// half of it. Scales come out 2^kLift times too large.
template <int kGroup, bool kOdd, int kLift>
struct NibbleScales : Multiplier {
  using Share = QuadShare<kGroup>;
  using Nibbles = std::conditional_t<Share::kGroups == 1, uint8_t, uint16_t>;  // A lane's.
  static constexpr int kBytes = 8 * 4 + 32 * sizeof(Nibbles);

  uint32_t own[Share::kGroups];

  template <typename F>
  __device__ static void pack(const LaneSource<F>& source, uint8_t* tile) {
    uint32_t nibbles = 0;
    for (int row = 0; row < 2; ++row) {
      const auto& block = source.block(row, 0);
      reinterpret_cast<uint16_t*>(tile)[quad_index() * 2 + row] = block.d.bits;
      for (int group = 0; group < Share::kGroups; ++group) {
        nibbles |= F::factor(block, source.group(Share::col(group))) >> kOdd << (group * 2 + row) * 4;
      }
    }
    reinterpret_cast<Nibbles*>(tile + 32)[lane_index()] = nibbles;
  }
  __device__ void load(const uint8_t* tile, uint32_t lane) {
    const float2 d = unpack_f16(reinterpret_cast<const uint32_t*>(tile)[lane / 4]);
    const uint32_t nibbles = reinterpret_cast<const Nibbles*>(tile + 32)[lane];
    // A nibble stays where it is, in the mantissa of a float whose exponent makes it count as it should.
    const auto factor = [&](int index) {
      const uint32_t power = (127 + 23 + kOdd - 4 * index) << 23;
      return __uint_as_float(masked_or(nibbles, 15 << 4 * index, power)) - (__uint_as_float(power) - kOdd);
    };
    constexpr float kGain = std::bit_cast<float>((127 + kLift) << 23);
#pragma unroll
    for (int group = 0; group < Share::kGroups; ++group) {
      own[group] = pack_bf16(d.x * kGain * factor(2 * group), d.y * kGain * factor(2 * group + 1));
    }
  }
  __device__ void begin(int slice) {
    if (Share::starts_group(slice)) scale = Share::fetch(own, slice);
  }
};

// Where a weight is code · scale − offset. In bfloat16 that difference would cancel, so it is taken as
// (code − nearest) · scale + rest, where `nearest` is the code whose weight, `rest`, is closest to zero.
// With kFactors, each quad has its rows' d and dmin, and then each lane one word of factors and offset factors.
// Without, each lane has the d and dmin of its own group.
template <int kGroup, int kBits, bool kFactors>
struct OffsetScales {
  using Share = QuadShare<kGroup>;
  static constexpr int kBytes = kFactors ? 8 * 8 + 32 * 4 : 32 * 8;
  static constexpr int kFieldBits = 8 / Share::kGroups;

  uint32_t own_scale[Share::kGroups], own_nearest[Share::kGroups], own_rest[Share::kGroups];
  Pair scale, nearest, rest;

  template <typename F>
  __device__ static void pack(const LaneSource<F>& source, uint8_t* tile) {
    uint32_t fields = 0;
    for (int row = 0; row < 2; ++row) {
      const auto& block = source.block(row, Share::col(0));
      uint16_t* halves = reinterpret_cast<uint16_t*>(tile) + half_index<kFactors>(lane_index()) * 4 + row;
      halves[0] = block.d.bits, halves[2] = block.dmin.bits;
      if constexpr (kFactors) {
        for (int group = 0; group < Share::kGroups; ++group) {
          const int index = source.group(Share::col(group));
          const uint32_t two = F::factor(block, index) | F::offset_factor(block, index) << kFieldBits;
          fields |= two << first_bit(group, row);
        }
      }
    }
    if constexpr (kFactors) reinterpret_cast<uint32_t*>(tile + 64)[lane_index()] = fields;
  }
  __device__ void load(const uint8_t* tile, uint32_t lane) {
    const uint2 halves = reinterpret_cast<const uint2*>(tile)[half_index<kFactors>(lane)];
    const uint32_t fields = kFactors ? reinterpret_cast<const uint32_t*>(tile + 64)[lane] : 0;
    const float2 d = unpack_f16(halves.x), dmin = unpack_f16(halves.y);
#pragma unroll
    for (int group = 0; group < Share::kGroups; ++group) {
      float scales[2], codes[2], rests[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        scales[row] = (row ? d.y : d.x) * (kFactors ? bits(fields, first_bit(group, row), kFieldBits) : 1);
        const float offset =
            (row ? dmin.y : dmin.x) * (kFactors ? bits(fields, first_bit(group, row) + kFieldBits, kFieldBits) : -1);
        constexpr float kLast = (1 << kBits) - 1, kRounder = 0x1p23F;
        codes[row] = fmaf(__saturatef(offset * fast_inverse(scales[row] * kLast)), kLast, kRounder) - kRounder;
        rests[row] = fmaf(codes[row], scales[row], -offset);
      }
      own_scale[group] = pack_bf16(scales[0], scales[1]);
      own_nearest[group] = pack_bf16(128 + codes[0], 128 + codes[1]);
      own_rest[group] = pack_bf16(rests[0], rests[1]);
    }
  }
  __device__ void begin(int slice) {
    if (!Share::starts_group(slice)) return;
    scale = Share::fetch(own_scale, slice);
    nearest = Share::fetch(own_nearest, slice);
    rest = Share::fetch(own_rest, slice);
  }
  // The levels are 128 + code.
  __device__ Pair apply(Pair levels, int row) const {
    return __hfma2(__hsub2(levels, both(nearest, row)), both(scale, row), both(rest, row));
  }

 private:
  __device__ static constexpr int first_bit(int group, int row) { return (group * 2 + row) * 2 * kFieldBits; }
};

}  // namespace nibble::cuda
