// The codes of the codebook formats: the rows' indices as they are in the file, and a sign for each weight. The table
// holds the codebook, in as many copies as fit.
#pragma once

#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/weights/codes.cuh"

namespace nibble::cuda {

// kCount indices into a table of kRows rows, as one string of bits. The lanes of a warp hold kHolders strings, each
// shared by neighbours. What exceeds a byte for each index is stored apart, as the tail.
template <int kCount, unsigned kRows, int kHolders>
class Indices {
  static constexpr int kBits = std::countr_zero(kRows), kWords = kCount / 4, kTailBytes = kCount * (kBits - 8) / 8;
  using Vector = std::conditional_t<kWords == 2, uint2, uint4>;
  using Tail = std::conditional_t<kTailBytes == 1, uint8_t, std::conditional_t<kTailBytes == 2, uint16_t, uint32_t>>;
  static constexpr int kVectors = kCount / sizeof(Vector);

 public:
  static constexpr int kBytes = kHolders * (kCount + kTailBytes);

  __device__ void set(int i, uint32_t index) {
    const int first = i * kBits;
    words_[first / 32] |= index << first % 32;
    if (first % 32 + kBits > 32) words_[first / 32 + 1] |= index >> (32 - first % 32);
  }
  __device__ void store(uint8_t* tile) const {
    const int holder = lane_index() * kHolders / 32;
    for (int i = 0; i < kVectors; ++i) {
      reinterpret_cast<Vector*>(tile)[i * kHolders + holder] = reinterpret_cast<const Vector*>(words_)[i];
    }
    if constexpr (kTailBytes > 0) reinterpret_cast<Tail*>(tile + kHolders * kCount)[holder] = words_[kWords];
  }
  __device__ void load(const uint8_t* tile, uint32_t lane) {
    const uint32_t holder = lane / (32 / kHolders);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      reinterpret_cast<Vector*>(words_)[i] = reinterpret_cast<const Vector*>(tile)[i * kHolders + holder];
    }
    if constexpr (kTailBytes > 0) words_[kWords] = reinterpret_cast<const Tail*>(tile + kHolders * kCount)[holder];
  }

  // The address of byte `offset` of the row that index i names, where rows are kStride bytes.
  template <unsigned kStride>
  __device__ uint32_t address(int i, const PairTable& table, uint32_t offset) const {
    if constexpr (kBits == 8) {
      return scaled_byte<kStride>(words_[i / 4], i % 4, table.start() + offset);
    } else {
      const int first = i * kBits - std::countr_zero(kStride);
      const uint32_t moved =
          first < 0 ? words_[0] << -first : __funnelshift_r(words_[first / 32], words_[first / 32 + 1], first % 32);
      return table.start() + masked_or(moved, (kRows - 1) * kStride, offset);
    }
  }

 private:
  alignas(Vector) uint32_t words_[kWords + 2];  // The last is only ever shifted out.
};

// What both kinds below consist of.
template <typename RowIndices>
struct SignedRows {
  static constexpr int kBytes = LaneWords<2>::kBytes + RowIndices::kBytes;

  LaneWords<2> signs;
  RowIndices indices;
  uint32_t lane;

  __device__ void store(uint8_t* tile) const {
    signs.store(tile);
    indices.store(tile + LaneWords<2>::kBytes);
  }
  __device__ void load(const uint8_t* tile, uint32_t own_lane) {
    lane = own_lane;
    signs.load(tile, lane);
    indices.load(tile + LaneWords<2>::kBytes, lane);
  }
};

// Vectors of eight. In bfloat16 one is a row of a matrix load, so a single instruction looks up a whole slice, with an
// index from each lane. Up to 256 rows have a copy in each group of banks; more rows meet in some.
// The signs of pair j are bit j mod 16 of both halves of a word.
template <unsigned kRows>
struct OctetCodes : SignedRows<Indices<kTileSlices, kRows, 32>> {
  static constexpr unsigned kCopies = PairTable::kBytes / 16 / kRows;

  uint32_t magnitudes[4];  // Of the current slice.

  __device__ static uint4 piece(const PackedMatrix& matrix, uint32_t index) {
    const uint2 row = __ldg(reinterpret_cast<const uint2*>(matrix.codebook) + index / kCopies);
    const auto two = [](uint32_t bytes, uint32_t selector) {
      return as_word(__hsub2(as_pair(__byte_perm(bytes, kPair128, selector)), as_pair(kPair128)));
    };
    return {two(row.x, 0x7170), two(row.x, 0x7372), two(row.y, 0x7170), two(row.y, 0x7372)};
  }

  __device__ void pack(const auto& source) {
#pragma unroll
    for (int pair = 0; pair < kLanePairs; ++pair) {
      const uint32_t index = __shfl_sync(kAllLanes, source.codebook_row(pair), lane_index() % 8 * 4);
      if (lane_index() / 8 == pair % 4) this->indices.set(pair / 4, index);
      this->signs[pair / 16] |= (source.sign(pair, 0) | source.sign(pair, 1) << 16) << pair % 16;
    }
  }

  __device__ Pair levels(int pair, const PairTable& table) {
    if (pair % 4 == 0) {
      load_matrices(magnitudes,
                    this->indices.template address<kCopies * 16>(pair / 4, table, this->lane % kCopies * 16));
    }
    return as_pair(masked_or(this->signs[pair / 16] << (15 - pair % 16), 0x80008000, magnitudes[pair % 4]));
  }
};

// Vectors of four, whose index two lanes share. Each such couple has its own copy of the codebook, in bytes. One
// permutation puts two magnitudes under their signs, where they read as subnormal numbers.
// The signs of pairs 2j and 2j + 1 are bit j mod 8 of the four bytes of a word.
template <unsigned kRows>
struct QuartetCodes : SignedRows<Indices<kLanePairs, kRows, 16>> {
  static constexpr int kLevelExponent = -133;  // A level is its magnitude times this power of two.

  __device__ static uint4 piece(const PackedMatrix& matrix, uint32_t index) {
    const uint32_t row = __ldg(reinterpret_cast<const uint32_t*>(matrix.codebook) + index / 4 % kRows);
    return {row, row, row, row};
  }

  __device__ void pack(const auto& source) {
#pragma unroll
    for (int pair = 0; pair < kLanePairs; ++pair) {
      this->indices.set(pair, source.codebook_row(pair));
      this->signs[pair / 16] |= (source.sign(pair, 0) | source.sign(pair, 1) << 8) << (pair % 2 * 16 + pair / 2 % 8);
    }
  }

  __device__ Pair levels(int pair, const PairTable& table) const {
    uint32_t magnitudes;
    asm("ld.shared.u16 %0, [%1];"
        : "=r"(magnitudes)
        : "r"(this->indices.template address<64>(pair, table, this->lane * 2)));
    const uint32_t four_signs = this->signs[pair / 16] << (7 - pair / 2 % 8) & 0x80808080;
    return as_pair(__byte_perm(magnitudes, four_signs, pair % 2 ? 0x7160 : 0x5140));
  }
};

template <typename Codes>
concept HasSubnormalLevels = requires {
  Codes::kLevelExponent;
};

}  // namespace nibble::cuda
