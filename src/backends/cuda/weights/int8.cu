#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/weights/int8.cuh"

namespace nibble::cuda {
namespace {

constexpr int kThreads = kBandTiles * 32;  // A warp for each tile of a stage.
constexpr int kStepsPerExpansion = 8;      // Enough to be worth filling a table for.

// Shares of the largest level, which is 1 in GQH.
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

// The bits of the bfloat16 magnitude that no entry of the matrix's table exceeds.
__device__ uint32_t largest_level(const PackedMatrix& matrix) {
  uint32_t largest = 0;
  for (const uint16_t level : matrix.levels) largest = max(largest, level & 0x7fffU);
  return largest;
}

// Decodes every code as the largest level, since the scale of each group has to fit whichever codes it holds.
__global__ void __launch_bounds__(kThreads) measure(const __grid_constant__ PackedMatrix matrix, Bfloat16* inverses) {
  const int band = blockIdx.x, tile_index = threadIdx.x / 32;
  if (tile_index >= matrix.band_tiles(band)) return;
  const uint32_t top = largest_level(matrix) * kEachHalf;
  Pair peaks[2] = {};
  const auto scan = [&]<typename Tile>() {
#pragma unroll 1
    for (int step = 0; step < matrix.steps; ++step) {
      Tile tile;
      tile.load(matrix.tiles + matrix.stage_offset(band, step) + tile_index * Tile::kBytes);
#pragma unroll
      for (int slice = 0; slice < kTileSlices; ++slice) {
        uint32_t weights[4];
        tile.decode(
            slice, [&](uint32_t, int) { return top; }, weights);
#pragma unroll
        for (int i = 0; i < 4; ++i) peaks[i % 2] = __hmax2_nan(peaks[i % 2], __habs2(as_pair(weights[i])));
      }
    }
  };
  visit_tile(matrix.format, scan, Int8TileFormats{});

  Pair peak = __hmax2_nan(__lows2bfloat162(peaks[0], peaks[1]), __highs2bfloat162(peaks[0], peaks[1]));
  for (const int distance : {1, 2}) peak = __hmax2_nan(peak, __shfl_xor_sync(kAllLanes, peak, distance));
  // The peak was rounded to bfloat16. 127.2 steps leave room for that, and for the rounding of a group's scale.
  const auto inverse = [](float x) { return __float2bfloat16_rd(x == 0 ? 0 : __fdiv_rd(127.2F, x)); };
  *reinterpret_cast<Pair*>(inverses + band * kBandRows + tile_index * kTileRows + quad_index() * 2) = {
      inverse(__low2float(peak)), inverse(__high2float(peak))};
}

__global__ void __launch_bounds__(kThreads)
    expand_steps(const __grid_constant__ Int8Matrix matrix, const __grid_constant__ PackedMatrix expanded) {
  __shared__ __align__(16) uint8_t entries[PairTable::kBytes];
  Int8Table::fill(entries, matrix, threadIdx.x, kThreads);
  __syncthreads();
  follow_previous_kernel();
  const int band = blockIdx.y, tile_index = threadIdx.x / 32;
  if (tile_index >= matrix.band_tiles(band)) return;
  const Int8Table table(entries);
  const Int8Decoder decoder(matrix, band * kBandRows + tile_index * kTileRows + quad_index() * 2);
  const int first = blockIdx.x * kStepsPerExpansion, end = min(matrix.steps, first + kStepsPerExpansion);
#pragma unroll 1
  for (int step = first; step < end; ++step) {
    const uint8_t* source = matrix.tiles + matrix.stage_offset(band, step) + tile_index * matrix.tile_bytes;
    Int8Fragments fragments;
    const auto decode = [&]<typename Tile>() {
      Tile tile;
      tile.load(source);
      decoder.decode(tile, table, fragments);
    };
    visit_tile(matrix.format, decode, Int8TileFormats{});
    auto* target = reinterpret_cast<uint4*>(const_cast<uint8_t*>(expanded.tiles) + expanded.stage_offset(band, step) +
                                            tile_index * ExpandedTile::kBytes);
#pragma unroll
    for (int i = 0; i < kTileSlices / 2; ++i) {
      target[i * 32 + lane_index()] = {fragments[i][0], fragments[i][1], fragments[i][2], fragments[i][3]};
    }
  }
}

}  // namespace

Int8Matrix describe_int8(const PackedMatrix& packed, Format format, const Header& header, Denominator denominator) {
  Int8Matrix matrix{packed, 1};
  std::vector<double> levels;
  visit_format(format, [&]<typename F>() {
    if constexpr (HasLevelList<typename TileOf<F>::Codes>) {
      for (int code = 0; code < 1 << F::kBits; ++code) levels.push_back(F::level(code, header));
    }
  });
  if (levels.empty()) return matrix;

  const double top = std::max(std::ranges::max(levels), -std::ranges::min(levels));
  for (double& level : levels) level /= top;
  const int n = denominator == Denominator::kFull && has_grid(format) ? 127 : optimal_denominator(levels);
  std::ranges::transform(levels, matrix.levels,
                         [&](double level) { return static_cast<int16_t>(std::lrint(level * n)); });
  matrix.level_unit = top / n * (format == Format::kNvfp4 ? kE4m3Shortfall : 1);
  return matrix;
}

void measure_rows(const PackedMatrix& matrix, Bfloat16* inverses, cudaStream_t stream) {
  measure<<<matrix.bands(), kThreads, 0, stream>>>(matrix, inverses);
  check(cudaGetLastError());
}

void expand(const Int8Matrix& matrix, const PackedMatrix& expanded, cudaStream_t stream) {
  const dim3 blocks(ceil_div(matrix.steps, kStepsPerExpansion), matrix.bands());
  launch_overlapped(expand_steps, {blocks, kThreads, 0, stream}, matrix, expanded);
}

}  // namespace nibble::cuda
