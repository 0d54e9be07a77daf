#include <cmath>
#include <type_traits>

#include "backends/cuda/runtime.h"
#include "backends/cuda/weights/pack.h"
#include "backends/cuda/weights/tile.cuh"

namespace nibble::cuda {
namespace {

__device__ const uint8_t kZeroBlock[256] = {};

// A block packs one stage, and each of its warps one tile.
template <typename F>
__global__ void __launch_bounds__(kBandTiles * 32)
    pack_stage(const uint8_t* source, int first_band, int rows, int cols, PackedMatrix packed) {
  const int band = first_band + blockIdx.y, step = blockIdx.x, tile = threadIdx.x / 32;
  if (tile >= packed.band_tiles(band)) return;
  const int64_t row_bytes = int64_t{cols} / F::kWeights * sizeof(typename F::Block);
  const int row = blockIdx.y * kBandRows + tile * kTileRows + quad_index() * 2;
  const auto start = [&](int index) { return index < rows ? source + index * row_bytes : nullptr; };
  TileOf<F>::pack(LaneSource<F>{{start(row), start(row + 1)}, kZeroBlock, step * kTileCols, cols},
                  const_cast<uint8_t*>(packed.tiles) + packed.stage_offset(band, step) + tile * TileOf<F>::kBytes);
}

template <typename F, typename... Fs>
Format tile_format(FormatList<Fs...> /*among*/) {
  constexpr bool kOnlyFormat = sizeof...(Fs) == 1;
  static_assert(kOnlyFormat || (std::is_same_v<TileOf<F>, TileOf<Fs>> + ...) == 1,
                "list each kind of tile once in TileFormats");
  Format found{};
  ((found = std::is_same_v<TileOf<F>, TileOf<Fs>> ? Fs::kFormat : found), ...);
  return found;
}

template <typename F>
PackedMatrix describe(int rows, int cols, const Header& header) {
  PackedMatrix packed{.rows = rows,
                      .steps = ceil_div(cols, kTileCols),
                      .tile_bytes = TileOf<F>::kBytes,
                      .scale = 1,
                      .format = tile_format<F>(TileFormats{})};
  using Codes = typename TileOf<F>::Codes;
  constexpr bool kNvfp4 = F::kFormat == Format::kNvfp4;
  if constexpr (HasGrids<F>) packed.scale = header.scale / 15 * RatioScales::kShortfall;
  if constexpr (CodebookFormat<F>) packed.scale = F::kFormat == Format::kGqh2C ? F::kUnit / 15 : F::kUnit;
  if constexpr (HasSubnormalLevels<Codes>)
    packed.scale = std::ldexp(packed.scale, -Codes::kLevelExponent - kSubnormalLift);
  if constexpr (kNvfp4 || F::kFormat == Format::kFp8) packed.scale = header.divides ? 1 / header.scale : header.scale;
  if constexpr (GroupedFormat<F> && LooksUp<Codes>) {
    constexpr float kGain = kNvfp4 ? kE4m3Shortfall : F::kFormat == Format::kMxfp4 ? 0.5F : 1;  // See their scales.
    for (int code = 0; code < 1 << F::kBits; ++code) {
      packed.levels[code] = Bfloat16::from(F::level(code, header) * kGain).bits;
    }
  }
  return packed;
}

}  // namespace

bool looks_up(Format tile_format) {
  bool result = false;
  visit_tile(
      tile_format, [&]<typename Tile>() { result = LooksUp<typename Tile::Codes>; }, TileFormats{});
  return result;
}

PackedMatrix describe_packed(Format format, int rows, int cols, const Header& header) {
  return visit_format(format, [&]<typename F>() { return describe<F>(rows, cols, header); });
}

std::span<const uint8_t> codebook_of(Format format) {
  return visit_format(format, [&]<typename F>() -> std::span<const uint8_t> {
    if constexpr (CodebookFormat<F>) return {F::codebook(), F::kRows * F::kVector};
    return {};
  });
}

void pack_rows(Format format, const uint8_t* source, int first_row, int rows, int cols, const PackedMatrix& packed,
               cudaStream_t stream) {
  const auto kernel = visit_format(format, [&]<typename F>() { return &pack_stage<F>; });
  const dim3 stages(packed.steps, ceil_div(rows, kBandRows));
  kernel<<<stages, kBandTiles * 32, 0, stream>>>(source, first_row / kBandRows, rows, cols, packed);
  check(cudaGetLastError());
}

}  // namespace nibble::cuda
