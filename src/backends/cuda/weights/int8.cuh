// Decodes tiles to the A operand of int8 matrix instructions. Instruction i multiplies slices 2i and 2i + 1.
#pragma once

#include <concepts>

#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/weights/int8.h"
#include "backends/cuda/weights/tile.cuh"

namespace nibble::cuda {

using Int8Fragments = uint32_t[kTileSlices / 2][4];

// A tile as `expand` writes it.
struct ExpandedTile : LaneWords<kTileSlices * 2> {
  static_assert(kBytes == Int8Matrix::kExpandedTileBytes);
};

// What lane q of a quad has of a turned slice: values 4q to 4q + 3 of both its rows, in steps. Adding kBias makes a
// byte of each value its nearest integer.
struct TurnedFloats {
  static constexpr float kBias = 0x1.8p15F + 0.5F;

  float sums[2][4];

  __device__ float value(int row, int index) const { return sums[index / 2][row * 2 + index % 2]; }
  __device__ uint32_t bytes(int row) const {
    const auto two = [&](int first) {
      return __byte_perm(__float_as_uint(value(row, first)), __float_as_uint(value(row, first + 1)), 0x51);
    };
    return __byte_perm(two(0), two(2), 0x5410);
  }
};

struct TurnedHalves {
  static constexpr float kBias = 0x1.8p10F;

  uint32_t sums[2][2];

  __device__ float value(int row, int index) const {
    const float2 pair = unpack_f16(sums[index / 2][row]);
    return index % 2 ? pair.y : pair.x;
  }
  __device__ uint32_t bytes(int row) const { return __byte_perm(sums[0][row], sums[1][row], 0x6420); }
};

// Turns and rounds a lane's two rows. The tensor cores do both: they multiply a slice by the Hadamard matrix, and add
// the bias.
class Int8Decoder {
 public:
  static_assert(kRunCols == kTileCols / kTileSlices);

  // To measure values, leave out the bias, and the offset too until they are in steps.
  __device__ explicit Int8Decoder(Pair inverses, float offset = kWeightOffset, bool biased = true)
      : inverses_(inverses), offset_(offset), biased_(biased) {}

  // Calls take(slice, turned) for each slice in order. The whole warp takes part.
  template <typename Tile>
  __device__ __forceinline__ void turn(Tile tile, const PairTable& table, auto take) const {
    if constexpr (std::is_same_v<decltype(tile.scales), RatioScales>) {
      turn_halves(tile, table, take);
    } else {
      turn_floats(tile, table, take);
    }
  }

  template <typename Tile>
  __device__ __forceinline__ void decode(const Tile& tile, const PairTable& table, Int8Fragments& out) const {
    if constexpr (std::is_same_v<Tile, ExpandedTile>) {
#pragma unroll
      for (int i = 0; i < 2 * kTileSlices; ++i) out[i / 4][i % 4] = tile[i];
    } else {
      turn(tile, table, [&](int slice, const auto& turned) {
#pragma unroll
        for (int row = 0; row < 2; ++row) out[slice / 2][slice % 2 * 2 + row] = turned.bytes(row);
      });
    }
  }

 private:
  // The lane's share of the matrix, as the B operands of two instructions, in a 16-bit type whose 1 has these bits.
  struct Hadamard {
    uint32_t operands[2][2];

    __device__ explicit Hadamard(uint32_t one) {
      const int lane = threadIdx.x % 32, quad = lane / 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int index = quad / 2 * 4 + i / 2 * 2 + quad % 2, col = lane % 4 * 2 + i % 2 * 8;
        const uint32_t signs = hadamard_negates(col, index) << 15 | hadamard_negates(col + 1, index) << 31;
        operands[i / 2][i % 2] = one * kEachHalf | signs;
      }
    }
  };

  template <typename Tile>
  __device__ __forceinline__ void turn_floats(Tile& tile, const PairTable& table, auto take) const {
    const Hadamard hadamard(Bfloat16::from(1).bits);
    const Pair offset = __float2bfloat162_rn(-offset_);
    const float bias = biased_ ? TurnedFloats::kBias : 0;
#pragma unroll
    for (int slice = 0; slice < kTileSlices; ++slice) {
      uint32_t weights[4];
      Pair factors = inverses_;
      // Where levels are tiny, a scale times an inverse would overflow.
      if constexpr (std::derived_from<decltype(tile.scales), Multiplier> && !HasSubnormalLevels<typename Tile::Codes>) {
        tile.scales.begin(slice);
        factors = __hmul2(tile.scales.scale, inverses_);
#pragma unroll
        for (int i = 0; i < 4; ++i) weights[i] = as_word(tile.codes.levels(slice * 4 + i, table));
      } else {
        tile.decode(slice, table, weights);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[i] = as_word(__hfma2(as_pair(weights[i]), both(factors, i % 2), offset));
      TurnedFloats turned;
#pragma unroll
      for (int i = 0; i < 2; ++i) mma_bf16(turned.sums[i], weights, hadamard.operands[i], {bias, bias, bias, bias});
      take(slice, turned);
    }
  }

  // GQH's levels are float16 here, and so are the sums, which saves a fifth of the instructions.
  template <typename Tile>
  __device__ __forceinline__ void turn_halves(Tile& tile, const PairTable& table, auto take) const {
    const auto halves = [](uint32_t word) { return reinterpret_cast<const __half2&>(word); };
    const auto word = [](__half2 pair) { return reinterpret_cast<const uint32_t&>(pair); };
    const Hadamard hadamard(Half::from(1).bits);
    const __half2 offset = __float2half2_rn(-offset_);
    const uint32_t bias = biased_ ? Half::from(TurnedHalves::kBias).bits * kEachHalf : 0;

    // `d` is made for factors that count the least bfloat16. Here they are converted as the mantissa of 1,024. Only a
    // block whose factors are all zero can exceed the cap.
    const float2 d = unpack_bf16(as_word(tile.scales.d[0])), inverses = unpack_bf16(as_word(inverses_));
    const auto times = [](float value, float inverse) { return value * (inverse * Bfloat16{1}.value()); };
    const __half2 unit =
        __hmin2(__floats2half2_rn(times(d.x, inverses.x), times(d.y, inverses.y)), __float2half2_rn(63));
    const __half2 excess = __hmul2(unit, __float2half2_rn(-1024));
#pragma unroll
    for (int slice = 0; slice < kTileSlices; ++slice) {
      const uint32_t nibbles = (slice < 4 ? tile.scales.factors.x : tile.scales.factors.y) >> (slice % 4 * 4);
      const __half2 scales = __hfma2(halves(masked_or(nibbles, 15 * kEachHalf, 0x6400 * kEachHalf)), unit, excess);
      uint32_t weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const __half2 levels = halves(as_word(tile.codes.levels(slice * 4 + i, table)));
        weights[i] = word(__hfma2(levels, i % 2 ? __high2half2(scales) : __low2half2(scales), offset));
      }
      TurnedHalves turned;
#pragma unroll
      for (int i = 0; i < 2; ++i) mma_f16(turned.sums[i], weights, hadamard.operands[i], {bias, bias});
      take(slice, turned);
    }
  }

  Pair inverses_;
  float offset_;
  bool biased_;
};

__device__ inline Pair row_inverses(const Int8Matrix& matrix, int first_row) {
  return *reinterpret_cast<const Pair*>(matrix.inverses + first_row);
}

}  // namespace nibble::cuda
