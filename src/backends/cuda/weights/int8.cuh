// Decodes tiles to the A operand of int8 matrix instructions. Instruction i multiplies slices 2i and 2i + 1. A register
// holds a lane's four weights of one row and slice, and activations are put in the same order.
#pragma once

#include <type_traits>

#include "backends/cuda/weights/int8.h"
#include "backends/cuda/weights/tile.cuh"

namespace nibble::cuda {

using Int8Fragments = uint32_t[kTileSlices / 2][4];

using Int8TileFormats = FormatList<Gqh4, Gqh3, Q6K, Q8_0, Nvfp4, Fp8, Iq4Xs, Q4K, Iq4Nl, Gqh2H, Q5K, Q3K, Q2K, Bf16>;

template <typename Codes>
concept HasLevelList = requires(Codes codes) {
  codes.slice_word(0);
};

template <typename Codes>
concept HasIntegerPairs = requires(Codes codes) {
  codes.integers(0);
};

// Two integers in one word, as low + 65,536 · high, so that one multiplication scales both.
template <int kBits>
struct IntegerPairs {
  __device__ static uint4 piece(const PackedMatrix& matrix, uint32_t index) {
    const auto level = [&](int first) { return static_cast<int16_t>(matrix.levels[bits(index / 8, first, kBits)]); };
    const uint32_t pair = level(0) + level(kBits) * 65536;
    return {pair, pair, pair, pair};
  }
};

template <int kBits>
__device__ IntegerPairs<kBits> int8_entries(LookupCodes<kBits>);

// A selector nibble of 8 or more spreads the chosen byte's top bit.
__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// GQH3 and GQH4, which most weights are in, have a faster table: for each scale, the finished integers of codes 0 to 7,
// once for every quad. A byte permutation then looks up four weights at once.
class ScaleTable {
 public:
  static constexpr int kScales = 512;  // Enough for a denominator of 64 or more.
  static constexpr int kEntryBytes = 8 * 8;
  static_assert(kScales * kEntryBytes == PairTable::kBytes);

  __device__ explicit ScaleTable(const void* shared) : quad_base_(shared_address(shared) + quad_index() * 8) {}

  // `scales` has a half for each row, and `codes` four nibbles below 8 in its low half.
  __device__ uint32_t operator()(uint32_t scales, int row, uint32_t codes) const {
    uint32_t low, high;
    asm("ld.shared.v2.u32 {%0, %1}, [%2];"
        : "=r"(low), "=r"(high)
        : "r"(__dp2a_lo(scales, static_cast<uint32_t>(kEntryBytes << 8 * row), quad_base_)));
    return permute_bytes(low, high, codes);
  }

  __device__ static void fill(void* shared, const Int8Matrix& matrix, int thread, int threads) {
#pragma unroll 1
    for (int piece = thread; piece < PairTable::kBytes / 16; piece += threads) {
      const auto product = [&](int code) {  // Ties go away from zero, so a level and its negative are complements.
        const int level = static_cast<int16_t>(matrix.levels[code]);
        return level * (piece / (kEntryBytes / 16)) - (level < 0);
      };
      const auto two = [&](int code) { return permute_bytes(product(code), product(code + 1), 0x51); };
      const uint32_t low = permute_bytes(two(0), two(2), 0x5410), high = permute_bytes(two(4), two(6), 0x5410);
      static_cast<uint4*>(shared)[piece] = {low, high, low, high};
    }
  }

 private:
  uint32_t quad_base_;
};

template <typename T>
concept HasScaleTable = std::is_same_v<T, TileOf<Gqh3>> || std::is_same_v<T, TileOf<Gqh4>>;

// The memory of one table, as either kind.
struct Int8Table {
  PairTable pairs;
  ScaleTable scales;

  __device__ explicit Int8Table(const void* shared) : pairs(shared), scales(shared) {}

  // As PairTable::fill. It does nothing for a format without a table.
  __device__ static void fill(void* shared, const Int8Matrix& matrix, int thread, int threads) {
    const auto fill_for = [&]<typename Tile>() {
      using Codes = typename Tile::Codes;
      if constexpr (HasScaleTable<Tile>) {
        ScaleTable::fill(shared, matrix, thread, threads);
      } else if constexpr (LooksUp<Codes>) {
        PairTable::fill<decltype(int8_entries(Codes{}))>(shared, matrix, thread, threads);
      }
    };
    visit_tile(matrix.format, fill_for, Int8TileFormats{});
  }
};

// A tile as `expand` writes it.
struct ExpandedTile : LaneWords<kTileSlices * 2> {
  static_assert(kBytes == Int8Matrix::kExpandedTileBytes);
};

// Decodes one lane's two rows.
class Int8Decoder {
 public:
  __device__ Int8Decoder(const Int8Matrix& matrix, int first_row)
      : inverses_(*reinterpret_cast<const Pair*>(matrix.inverses + first_row)) {
    const float unit = matrix.level_unit * (256 * kFactorShortfall);
    factors_ = {__low2float(inverses_) * unit, __high2float(inverses_) * unit};
  }

  __device__ float step(int row) const {
    const float inverse = row ? __high2float(inverses_) : __low2float(inverses_);
    return inverse == 0 ? 0 : 1 / inverse;
  }

  template <typename Tile>
  __device__ __forceinline__ void decode(Tile tile, const Int8Table& table, Int8Fragments& out) const {
#pragma unroll
    for (int slice = 0; slice < kTileSlices; ++slice) {
      uint32_t* rows = out[slice / 2] + slice % 2 * 2;
      if constexpr (std::is_same_v<Tile, ExpandedTile>) {
        rows[0] = tile[2 * slice], rows[1] = tile[2 * slice + 1];
      } else if constexpr (HasScaleTable<Tile>) {
        look_up(tile.codes, slice, table.scales, fixed_ratios(tile.scales, slice), rows);
      } else if constexpr (HasLevelList<typename Tile::Codes> || HasIntegerPairs<typename Tile::Codes>) {
        // With scales in 256ths of a step, the high byte of each 16-bit product is its floor.
        tile.scales.begin(slice);
        const int2 scales = to_fixed(tile.scales.scale);
        const auto scaled = [&](int i) {
          return scale_pair(tile, table.pairs, slice * 4 + i, i % 2 ? scales.y : scales.x);
        };
        rows[0] = permute_bytes(scaled(0), scaled(2), 0x7531);
        rows[1] = permute_bytes(scaled(1), scaled(3), 0x7531);
      } else {
        uint32_t weights[4];
        tile.decode(slice, table.pairs, weights);
        rows[0] = narrow(weights[0], weights[2], both(inverses_, 0));
        rows[1] = narrow(weights[1], weights[3], both(inverses_, 1));
      }
    }
  }

 private:
  // Keeps the factors finite although NVFP4's levels are kE4m3Shortfall too large.
  static constexpr float kFactorShortfall = 0x1p-24F;

  // Both rows' values in 256ths of a step.
  __device__ __forceinline__ int2 to_fixed(Pair values) const {
    constexpr float kRounder = 0x1.8p23F * kFactorShortfall;
    const float2 both = unpack_bf16(as_word(values));
    return {__float_as_int(fmaf(both.x, factors_.x, kRounder)) - __float_as_int(kRounder),
            __float_as_int(fmaf(both.y, factors_.y, kRounder)) - __float_as_int(kRounder)};
  }

  template <typename Tile>
  __device__ __forceinline__ uint32_t scale_pair(const Tile& tile, const PairTable& table, int pair, int scale) const {
    using Codes = typename Tile::Codes;
    if constexpr (HasLevelList<Codes>) {
      return as_word(tile.codes.levels(pair, table)) * scale;
    } else if constexpr (requires { tile.scales.rest; }) {
      const int2 rests = to_fixed(tile.scales.rest);
      const int nearest = bits(as_word(tile.scales.nearest), pair % 2 * 16, 16);
      return tile.codes.integers(pair) * scale + ((pair % 2 ? rests.y : rests.x) - nearest * scale) * kEachHalf;
    } else {
      return tile.codes.integers(pair) * scale - Codes::kZero * kEachHalf * scale;
    }
  }

  // The same as two halves. The bits of a subnormal float16 are an integer, so one multiplication scales and rounds
  // both rows' ratios. A NaN must not lead outside the table.
  __device__ __forceinline__ uint32_t fixed_ratios(const RatioScales& scales, int slice) const {
    const float2 d = unpack_bf16(as_word(__hmul2(scales.d[0], as_pair(kEachHalf))));
    const uint32_t factors =
        pack_f16(fmaxf(d.x * (factors_.x / kFactorShortfall), 0), fmaxf(d.y * (factors_.y / kFactorShortfall), 0));
    const uint32_t ratios = (slice < 4 ? scales.factors.x : scales.factors.y) >> (slice % 4 * 4) & 0x000f000f;
    uint32_t pair;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(ratios), "r"(factors));
    return pair;
  }

  __device__ __forceinline__ static void look_up(const LookupCodes<3>& codes, int slice, const ScaleTable& table,
                                                 uint32_t scales, uint32_t* rows) {
    const uint32_t word = codes.slice_word(slice), nibbles = masked_or(word << 1, 0x70707070, word & 0x07070707);
    rows[0] = table(scales, 0, permute_bytes(nibbles, 0, 0x20));
    rows[1] = table(scales, 1, permute_bytes(nibbles, 0, 0x31));
  }

  // Code c of 8 or more is the complement of code 15 − c.
  __device__ __forceinline__ static void look_up(const LookupCodes<4>& codes, int slice, const ScaleTable& table,
                                                 uint32_t scales, uint32_t* rows) {
    const uint32_t word = codes.slice_word(slice), shifted = word << 4;
    const uint32_t nibbles = word ^ (word >> 3 & 0x11111111) * 15;
    rows[0] = table(scales, 0, permute_bytes(nibbles, 0, 0x20)) ^ permute_bytes(shifted, word, 0xeac8);
    rows[1] = table(scales, 1, permute_bytes(nibbles, 0, 0x31)) ^ permute_bytes(shifted, word, 0xfbd9);
  }

  // Adding 127.5 leaves the floor of a magnitude in the low byte, except that one under a quarter leaves 0xff. The
  // complement of that floor is the floor of the negative.
  __device__ __forceinline__ static uint32_t narrow(uint32_t first, uint32_t second, Pair inverse) {
    const auto floor = [&](uint32_t pair) {
      return as_word(__hfma2(__habs2(as_pair(pair)), inverse, __float2bfloat162_rn(127.5F)));
    };
    const uint32_t low = floor(first), high = floor(second);
    return (permute_bytes(low, high, 0x6420) & ~permute_bytes(low, high, 0xeca8)) ^
           permute_bytes(first, second, 0xfdb9);
  }

  Pair inverses_;
  float2 factors_;
};

}  // namespace nibble::cuda
