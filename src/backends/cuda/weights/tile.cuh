// A tile is its codes, then its scales. This file says which kinds each format takes.
#pragma once

#include "backends/cuda/weights/codebooks.cuh"
#include "backends/cuda/weights/codes.cuh"
#include "backends/cuda/weights/scales.cuh"

namespace nibble::cuda {

// One lane's share of a tile, in registers.
template <typename TileCodes, typename Scales>
struct Tile {
  using Codes = TileCodes;
  static constexpr int kBytes = Codes::kBytes + Scales::kBytes;
  static_assert(kBytes % 16 == 0, "tiles travel by bulk copies");

  Codes codes;
  Scales scales;

  __device__ static void pack(const auto& source, uint8_t* tile) {
    Codes packed{};
    packed.pack(source);
    packed.store(tile);
    Scales::pack(source, tile + Codes::kBytes);
  }

  __device__ __forceinline__ void load(const uint8_t* tile, uint32_t lane = lane_index()) {
    codes.load(tile, lane);
    scales.load(tile + Codes::kBytes, lane);
  }

  // The bfloat16 fragment of a slice. Slices are decoded in order, by the whole warp.
  __device__ __forceinline__ void decode(int slice, const auto& table, uint32_t (&fragment)[4]) {
    scales.begin(slice);
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = as_word(scales.apply(codes.levels(slice * 4 + i, table), i % 2));
  }
};

// The power of two by which the scales of subnormal levels are raised: as far as the largest, 2^21, can go.
constexpr int kSubnormalLift = 106;

namespace detail {

template <typename F>
__host__ __device__ auto codes_of() {
  if constexpr (F::kFormat == Format::kFp8 || F::kFormat == Format::kQ8_0) {
    return ByteCodes<F>{};
  } else if constexpr (FloatFormat<F>) {
    return Bf16Codes{};
  } else if constexpr (CodebookFormat<F>) {
    return std::conditional_t<F::kVector == 8, OctetCodes<F::kRows>, QuartetCodes<F::kRows>>{};
  } else if constexpr (HasOffsets<F>) {
    return IntegerCodes<F::kBits, 0>{};
  } else if constexpr (F::kBits > 4) {
    return IntegerCodes<F::kBits, 128 + F::kZero>{};
  } else {
    return LookupCodes<F::kBits>{};
  }
}

template <typename F>
__host__ __device__ auto scales_of() {
  if constexpr (FloatFormat<F>) {
    return NoScales{};
  } else if constexpr (HasGrids<F>) {
    return RatioScales{};
  } else if constexpr (F::kFormat == Format::kNvfp4) {
    return E4m3Scales{};
  } else if constexpr (F::kFormat == Format::kMxfp4) {
    return PowerScales{};
  } else if constexpr (CodebookFormat<F>) {
    return NibbleScales < F::kGroup, F::kMinFactor == 1, F::kVector == 4 ? kSubnormalLift : 0 > {};
  } else if constexpr (HasOffsets<F>) {
    return OffsetScales<F::kGroup, F::kBits, HasFactors<F>>{};
  } else {
    return HalfScales<F::kGroup, HasFactors<F>>{};
  }
}

}  // namespace detail

template <typename F>
using TileOf = Tile<decltype(detail::codes_of<F>()), decltype(detail::scales_of<F>())>;

// One format for each kind of tile; PackedMatrix::format is among them.
#ifdef NIBBLE_ONLY_FORMAT  // For builds that only show that the kernels compile.
using TileFormats = FormatList<NIBBLE_ONLY_FORMAT>;
#else
using TileFormats = FormatList<Gqh4, Gqh3, Q6K, Q8_0, Nvfp4, Fp8, Iq4Xs, Q4K, Iq4Nl, Gqh2H, Gqh2C, Q5K, Q3K, Q2K, Bf16,
                               Iq3S, Iq3Xxs, Iq2S, Iq2Xs, Iq2Xxs, Mxfp4, Q4_1, Q5_0, Q5_1>;
#endif

// Calls visitor.template operator()<Tile>() for the kind of tile of a packed matrix.
template <typename Visitor, typename... Fs>
__forceinline__ constexpr void visit_tile(Format format, Visitor&& visitor, FormatList<Fs...> /*among*/) {
  static_cast<void>(((format == Fs::kFormat && (visitor.template operator()<TileOf<Fs>>(), true)) || ...));
}

// As PairTable::fill. It does nothing for a format without a table.
__device__ inline void fill_table(void* shared, const PackedMatrix& matrix, int thread, int threads) {
  const auto fill = [&]<typename Tile>() {
    if constexpr (LooksUp<typename Tile::Codes>) PairTable::fill<typename Tile::Codes>(shared, matrix, thread, threads);
  };
  visit_tile(matrix.format, fill, TileFormats{});
}

}  // namespace nibble::cuda
