#include <type_traits>

#include "backends/cuda/runtime.h"
#include "backends/cuda/weights/pack.h"
#include "backends/cuda/weights/tile.cuh"

namespace nibble::cuda {
namespace {

using TiledFormats =
    FormatList<F32, F16, Bf16, Fp8, Q4_0, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K, Iq4Nl, Iq4Xs, Nvfp4, Gqh4, Gqh3, Gqh2H, Gqh2C>;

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
  static_assert((std::is_same_v<TileOf<F>, TileOf<Fs>> + ...) == 1, "list each kind of tile once in TileFormats");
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
  constexpr bool kNvfp4 = F::kFormat == Format::kNvfp4;
  if constexpr (HasGrids<F>) packed.scale = header.scale / 15;
  if constexpr (CodebookFormat<F>) packed.scale = 1.0F / (15 * 64);
  if constexpr (kNvfp4 || F::kFormat == Format::kFp8) packed.scale = header.divides ? 1 / header.scale : header.scale;
  if constexpr (GroupedFormat<F> && LooksUp<typename TileOf<F>::Codes>) {
    for (int code = 0; code < 1 << F::kBits; ++code) {
      packed.levels[code] = Bfloat16::from(F::level(code, header) * (kNvfp4 ? kE4m3Shortfall : 1)).bits;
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
  return visit_format(
      format, [&]<typename F>() { return describe<F>(rows, cols, header); }, TiledFormats{});
}

void pack_rows(Format format, const uint8_t* source, int first_row, int rows, int cols, const PackedMatrix& packed,
               cudaStream_t stream) {
  const auto kernel = visit_format(
      format, [&]<typename F>() { return &pack_stage<F>; }, TiledFormats{});
  const dim3 stages(packed.steps, ceil_div(rows, kBandRows));
  kernel<<<stages, kBandTiles * 32, 0, stream>>>(source, first_row / kBandRows, rows, cols, packed);
  check(cudaGetLastError());
}

}  // namespace nibble::cuda
