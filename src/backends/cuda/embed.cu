#include "backends/cuda/embed.h"
#include "backends/cuda/weights/tile.cuh"

namespace nibble::cuda {
namespace {

constexpr int kWarps = 8;

// A warp decodes the tile that holds 128 columns of its token's row, and keeps that row.
template <typename Tile>
__global__ void __launch_bounds__(kWarps * 32)
    embed(const __grid_constant__ PackedMatrix table, const __grid_constant__ BatchView batch, const int32_t* tokens,
          TensorView out) {
  constexpr bool kLooksUp = LooksUp<typename Tile::Codes>;
  __shared__ __align__(16) uint8_t entries[kLooksUp ? PairTable::kBytes : 1];
  if constexpr (kLooksUp) {
    PairTable::fill<typename Tile::Codes>(entries, table, threadIdx.x, kWarps * 32);
    __syncthreads();
  }
  const int row = blockIdx.x, step = blockIdx.y * kWarps + threadIdx.x / 32;
  if (step >= table.steps) return;
  int token = tokens[row];
  if (batch.span_count > 0) {
    const SpanView& span = batch.span_of(row);
    const int position = span.position + row - span.first_row;
    if (token == kSampledToken) token = batch.sampled_tokens[span.slot];
    if (token == kDraftedToken) token = batch.drafted(span, position);
    if (step == 0 && threadIdx.x == 0) batch.token(span, position) = token;
  }

  Tile tile;
  tile.load(table.tiles + table.stage_offset(token / kBandRows, step) + token % kBandRows / kTileRows * Tile::kBytes);
  const PairTable levels(entries);
  const float scale = table.scale * (table.row_scales ? table.row_scales[token] : 1);
#pragma unroll
  for (int slice = 0; slice < kTileSlices; ++slice) {
    uint32_t fragment[4];
    tile.decode(slice, levels, fragment);
    if (quad_index() != token % kTileRows / 2) continue;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float2 pair = unpack_bf16(token % 2 ? fragment[i + 1] : fragment[i]);
      *reinterpret_cast<float2*>(out.row(row) + step * kTileCols + pair_col(slice * 4 + i)) = {pair.x * scale,
                                                                                               pair.y * scale};
    }
  }
}

}  // namespace

void run_embed(const PackedMatrix& table, const BatchView& batch, const int32_t* tokens, const TensorView& out,
               cudaStream_t stream) {
  const dim3 grid(batch.rows, ceil_div(table.steps, kWarps));
  decltype(&embed<TileOf<Gqh4>>) kernel = nullptr;
  visit_tile(
      table.format, [&]<typename Tile>() { kernel = embed<Tile>; }, TileFormats{});
  kernel<<<grid, kWarps * 32, 0, stream>>>(table, batch, tokens, out);
  check(cudaGetLastError());
}

void look_up_rows(const PackedMatrix& table, const int32_t* tokens, int count, const TensorView& out,
                  cudaStream_t stream) {
  run_embed(table, {.rows = count}, tokens, out, stream);
}

}  // namespace nibble::cuda
