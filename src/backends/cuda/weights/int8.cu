#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/weights/int8.cuh"

namespace nibble::cuda {
namespace {

constexpr int kThreads = kBandTiles * 32;  // A warp for each tile of a stage.
constexpr int kStepsPerExpansion = 8;      // Enough to be worth filling a table for.

int optimal_denominator(const std::vector<double>& levels) {
  int best = 0;
  double least = INFINITY;
  for (int denominator = 127; denominator > 0; --denominator) {
    double error = 0;
    for (const double level : levels) error += std::pow(std::nearbyint(level * denominator) / denominator - level, 2);
    if (error < least) least = error, best = denominator;
  }
  return best;
}

// The largest turned magnitude in each of a lane's two rows, in steps.
__device__ float2 row_peaks(const PackedMatrix& matrix, const PairTable& table, const Int8Decoder& decoder) {
  uint32_t peaks[2] = {};  // Magnitudes compare as their bits do, and a NaN wins.
  const auto scan = [&]<typename Tile>() {
#pragma unroll 1
    for (int step = 0; step < matrix.steps; ++step) {
      Tile tile;
      tile.load(matrix.tiles + matrix.stage_offset(blockIdx.x, step) + threadIdx.x / 32 * Tile::kBytes);
      decoder.turn(tile, table, [&](int /*slice*/, const auto& turned) {
#pragma unroll
        for (int i = 0; i < 8; ++i)
          peaks[i / 4] = max(peaks[i / 4], __float_as_uint(fabsf(turned.value(i / 4, i % 4))));
      });
    }
  };
  visit_tile(matrix.format, scan, TileFormats{});
  const uint32_t quad = 0xf << quad_index() * 4;
  return {__uint_as_float(__reduce_max_sync(quad, peaks[0])), __uint_as_float(__reduce_max_sync(quad, peaks[1]))};
}

// A row's inverse takes part in roundings, so each guess is tried with the decoder's own arithmetic until all fit.
__global__ void __launch_bounds__(kThreads) measure(const __grid_constant__ PackedMatrix matrix, Bfloat16* out) {
  constexpr float kTarget = 126.5F, kLimit = 127.4F;
  __shared__ __align__(16) uint8_t entries[PairTable::kBytes];
  fill_table(entries, matrix, threadIdx.x, kThreads);
  __syncthreads();
  if (threadIdx.x / 32 >= matrix.band_tiles(blockIdx.x)) return;
  Pair inverses = __float2bfloat162_rn(64);  // The most that keeps GQH's sums within float16.
  for (bool first = true;; first = false) {
    const float2 peaks = row_peaks(matrix, PairTable(entries), Int8Decoder(inverses, first ? 0 : kWeightOffset, false));
    if (!first && !__any_sync(kAllLanes, peaks.x > kLimit || peaks.y > kLimit)) break;
    const auto refit = [&](float inverse, float peak) {
      if (!isfinite(peak)) return __float2bfloat16(NAN);
      return __float2bfloat16_rd(peak == 0 ? 0 : first || peak > kLimit ? __fdiv_rd(inverse * kTarget, peak) : inverse);
    };
    inverses = {refit(inverses.x, peaks.x), refit(inverses.y, peaks.y)};
  }
  *reinterpret_cast<Pair*>(out + blockIdx.x * kBandRows + threadIdx.x / 32 * kTileRows + quad_index() * 2) = inverses;
}

__global__ void __launch_bounds__(kThreads) expand_steps(const __grid_constant__ Expansion expansion) {
  int index = 0, band = blockIdx.y;
  while (band >= expansion.sources[index].bands()) band -= expansion.sources[index++].bands();
  const Int8Matrix& matrix = expansion.sources[index];
  const PackedMatrix& expanded = expansion.targets[index];
  __shared__ __align__(16) uint8_t entries[PairTable::kBytes];
  fill_table(entries, matrix, threadIdx.x, kThreads);
  __syncthreads();
  follow_previous_kernel();
  const int tile_index = threadIdx.x / 32;
  if (tile_index >= matrix.band_tiles(band)) return;
  const PairTable table(entries);
  const Int8Decoder decoder(row_inverses(matrix, band * kBandRows + tile_index * kTileRows + quad_index() * 2));
  const int first = blockIdx.x * kStepsPerExpansion, end = min(matrix.steps, first + kStepsPerExpansion);
  const uint8_t* source = matrix.tiles + matrix.stage_offset(band, first) + tile_index * matrix.tile_bytes;
  const auto expand_tiles = [&]<typename Tile>() {
    Tile next;
    next.load(source);
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      const Tile tile = next;
      if (step + 1 < end) next.load(source += matrix.stage_bytes(band));
      Int8Fragments fragments;
      decoder.decode(tile, table, fragments);
      auto* target = reinterpret_cast<uint4*>(const_cast<uint8_t*>(expanded.tiles) + expanded.stage_offset(band, step) +
                                              tile_index * ExpandedTile::kBytes);
#pragma unroll
      for (int i = 0; i < kTileSlices / 2; ++i) {
        target[i * 32 + lane_index()] = {fragments[i][0], fragments[i][1], fragments[i][2], fragments[i][3]};
      }
    }
  };
  visit_tile(matrix.format, expand_tiles, TileFormats{});
}

}  // namespace

Int8Matrix describe_int8(const PackedMatrix& packed, Format format, const Header& header, Denominator denominator) {
  Int8Matrix matrix{packed, 1};
  visit_format(format, [&]<typename F>() {
    if constexpr (HasGrids<F>) {
      std::vector<double> levels;
      for (int code = 0; code < 1 << F::kBits; ++code) levels.push_back(F::level(code, header));
      matrix.denominator = denominator == Denominator::kFull ? 127 : optimal_denominator(levels);
      std::ranges::transform(levels, matrix.levels,
                             [&](double level) { return Half::from(std::nearbyint(level * matrix.denominator)).bits; });
    }
  });
  return matrix;
}

void measure_rows(const PackedMatrix& matrix, Bfloat16* inverses, cudaStream_t stream) {
  measure<<<matrix.bands(), kThreads, 0, stream>>>(matrix, inverses);
  check(cudaGetLastError());
}

void expand(const Expansion& expansion, cudaStream_t stream) {
  int bands = 0;
  for (int index = 0; index < expansion.count; ++index) bands += expansion.sources[index].bands();
  const dim3 blocks(ceil_div(expansion.sources[0].steps, kStepsPerExpansion), bands);
  launch_overlapped(expand_steps, {blocks, kThreads, 0, stream}, expansion);
}

}  // namespace nibble::cuda
