// The ways in which a tile holds its codes. Each packs a lane's share, loads it, and gives the levels of a pair.
#pragma once

#include "backends/cuda/ptx/copy.cuh"
#include "backends/cuda/weights/lane.cuh"

namespace nibble::cuda {

// base + kStride · a byte of the word, in one dot product.
template <uint32_t kStride>
__device__ inline uint32_t scaled_byte(uint32_t word, int byte, uint32_t base) {
  const uint32_t pick = kStride << 16 * (byte % 2);
  return byte < 2 ? __dp2a_lo(pick, word, base) : __dp2a_hi(pick, word, base);
}

// A matrix's table in shared memory. For most formats it has the pair of levels that each value of a byte stands for,
// once for every bank, so that a lookup is one instruction for the address and one load without conflicts.
class PairTable {
 public:
  static constexpr int kBytes = 256 * 32 * 4;

  __device__ explicit PairTable(const void* shared)
      : start_(shared_address(shared)), lane_base_(start_ + lane_index() * 4) {}

  __device__ uint32_t start() const { return start_; }

  __device__ uint32_t operator()(uint32_t word, int byte) const {
    uint32_t pair;
    asm("ld.shared.u32 %0, [%1];" : "=r"(pair) : "r"(scaled_byte<128>(word, byte, lane_base_)));
    return pair;
  }

  // `threads` threads share the work. Synchronise them before the first lookup.
  template <typename Codes>
  __device__ static void fill(void* shared, const PackedMatrix& matrix, int thread, int threads) {
#pragma unroll 1
    for (int first = 0; first < kBytes / 64; first += threads) {
      const uint32_t run = first + thread;  // Of four pieces, which are mostly the same.
      if (run >= kBytes / 64) break;
#pragma unroll
      for (uint32_t i = 0; i < 4; ++i) {
        const uint32_t index = run * 4 | (i + run / 2) % 4;
        static_cast<uint4*>(shared)[index] = Codes::piece(matrix, index);
      }
    }
  }

 private:
  uint32_t start_;
  uint32_t lane_base_;
};

// `piece` gives 16 bytes of the table.
template <typename Codes>
concept LooksUp = requires(PackedMatrix matrix) {
  Codes::piece(matrix, 0);
};

// Up to 16 arbitrary levels. A byte holds the two codes of a pair in its low bits, and the table ignores the rest. At
// two bits, the high nibbles hold the next slice. At three, the top bits of three words make up a fourth.
template <int kBits>
struct LookupCodes : LaneWords<2 * kBits> {
  using LaneWords<2 * kBits>::words;

  __device__ static uint4 piece(const PackedMatrix& matrix, uint32_t index) {
    const uint32_t byte = index / 8;
    const uint32_t pair = matrix.levels[bits(byte, 0, kBits)] | matrix.levels[bits(byte, kBits, kBits)] << 16;
    return {pair, pair, pair, pair};
  }

  __device__ void pack(const auto& source) {
#pragma unroll
    for (int pair = 0; pair < kLanePairs; ++pair) {
      const int slice = pair / 4, first = pair % 4 * 8;
      const uint32_t byte = source.code(pair, 0) | source.code(pair, 1) << kBits;
      if constexpr (kBits == 4) {
        words[slice] |= byte << first;
      } else if constexpr (kBits == 2) {
        words[slice / 2] |= byte << (first + slice % 2 * 4);
      } else if (slice % 4 < 3) {
        words[slice - slice / 4] |= byte << first;
      } else {
#pragma unroll
        for (int i = 0; i < 3; ++i) words[slice / 4 * 3 + i] |= (byte >> 2 * i & 3) << (first + 6);
      }
    }
  }

  __device__ Pair levels(int pair, const auto& table) const { return as_pair(table(slice_word(pair / 4), pair % 4)); }

  // A byte for each pair of the slice.
  __device__ uint32_t slice_word(int slice) const {
    if constexpr (kBits == 4) {
      return words[slice];
    } else if constexpr (kBits == 2) {
      return words[slice / 2] >> (slice % 2 * 4);
    } else {
      if (slice % 4 < 3) return words[slice - slice / 4];
      const uint32_t* three = words + slice / 4 * 3;
      return select_bits(0x0f0f0f0f, select_bits(0x03030303, three[0] >> 6, three[1] >> 4), three[2] >> 2);
    }
  }
};

// Integers of up to six bits, in a low plane and perhaps a high one. In a plane, the codes of a pair lie at the same
// place in the two halves of a word. The level is 128 + code - kBias.
template <int kBits, int kBias>
struct IntegerCodes : LaneWords<2 * kBits> {
  using LaneWords<2 * kBits>::words;
  static constexpr int kLow = kBits >= 4 ? 4 : 2, kHigh = kBits - kLow;

  __device__ void pack(const auto& source) {
#pragma unroll
    for (int pair = 0; pair < kLanePairs; ++pair) {
      const uint32_t codes = source.code(pair, 0) | source.code(pair, 1) << 16;
      words[pair * kLow / 16] |= (codes & mask(kLow)) << (pair * kLow % 16);
      if constexpr (kHigh > 0)
        words[2 * kLow + pair * kHigh / 16] |= (codes >> kLow & mask(kHigh)) << (pair * kHigh % 16);
    }
  }

  // The bits of 128 + code in each half. Read as integers, they are the levels plus kZero.
  static constexpr uint32_t kZero = (kPair128 & 0xffff) + kBias - 128;
  __device__ uint32_t integers(int pair) const {
    uint32_t biased = masked_or(words[pair * kLow / 16] >> (pair * kLow % 16), mask(kLow), kPair128);
    if constexpr (kHigh > 0) {
      const uint32_t high = words[2 * kLow + pair * kHigh / 16];
      const int shift = pair * kHigh % 16 - kLow;
      biased = masked_or(shift < 0 ? high << -shift : high >> shift, mask(kHigh) << kLow, biased);
    }
    return biased;
  }

  __device__ Pair levels(int pair, const auto& /*table*/) const {
    return kBias == 0 ? as_pair(integers(pair)) : __hsub2(as_pair(integers(pair)), as_pair(kZero * kEachHalf));
  }

 private:
  __device__ static constexpr uint32_t mask(int count) { return ((1U << count) - 1) * kEachHalf; }
};

// Q8_0 and FP8. Bytes 0 and 2 of a word are one pair, and bytes 1 and 3 the next.
template <typename F>
struct ByteCodes : LaneWords<16> {
  __device__ void pack(const LaneSource<F>& source) {
#pragma unroll
    for (int pair = 0; pair < kLanePairs; ++pair) {
      const auto byte = [&](int element) -> uint32_t {
        if constexpr (FloatFormat<F>) {
          return source.block(pair % 2, pair_col(pair) + element).bits;
        } else {
          return source.code(pair, element) ^ 128;  // Two's complement.
        }
      };
      words[pair / 2] |= (byte(0) | byte(1) << 16) << (pair % 2 * 8);
    }
  }

  // The levels plus kZero, one in each half.
  static constexpr uint32_t kZero = 128;
  __device__ uint32_t integers(int pair) const requires(!FloatFormat<F>) {
    return __byte_perm(words[pair / 2] ^ 0x80808080, 0, pair % 2 ? 0x4341 : 0x4240);
  }

  __device__ Pair levels(int pair, const auto& /*table*/) const {
    const uint32_t word = words[pair / 2];
    if constexpr (FloatFormat<F>) {
      const uint32_t high = pair % 2 ? word : word << 8;
      const uint32_t small = masked_or(high, 0x80008000, high >> 4 & 0x07f007f0);
      return __hmul2(as_pair(small), __float2bfloat162_rn(kE4m3Shortfall));
    } else {  // The sign bit lands in the exponent, and turns the 128 that is subtracted into 256.
      const uint32_t low = pair % 2 ? word >> 8 : word;
      return __hsub2(as_pair(masked_or(low, 0x007f007f, kPair128)), as_pair(masked_or(low, 0x00800080, kPair128)));
    }
  }
};

// BF16, and F16 and F32 rounded to it, which is all that the tensor cores would see of them.
struct Bf16Codes : LaneWords<kLanePairs> {
  __device__ void pack(const auto& source) {
#pragma unroll
    for (int pair = 0; pair < kLanePairs; ++pair) {
      const auto weight = [&](int element) { return source.block(pair % 2, pair_col(pair) + element).value(); };
      words[pair] = pack_bf16(weight(0), weight(1));
    }
  }

  __device__ Pair levels(int pair, const auto& /*table*/) const { return as_pair(words[pair]); }
};

}  // namespace nibble::cuda
