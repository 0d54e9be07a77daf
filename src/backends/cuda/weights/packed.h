// Weights in the order that the tensor cores want them. Every kernel reads this one copy.
#pragma once

#include <cstdint>

#include "core/math.h"
#include "formats/format.h"

namespace nibble::cuda {

// A tile is one warp's share of a step along the columns; tile.cuh has its layout. A band is the rows that a block
// multiplies at once, and a stage is the tiles of one band at one step, which are contiguous.
constexpr int kTileRows = 16;
constexpr int kTileCols = 128;
constexpr int kBandTiles = 16;
constexpr int kBandRows = kBandTiles * kTileRows;

// Bands follow each other, and within a band the stages. Rows are padded with zeros to a warpgroup's 64, so the last
// band may have fewer tiles, and columns are padded to kTileCols.
//
// A weight is what its tile decodes to, times `scale`, times its row's scale if there are any.
struct PackedMatrix {
  const uint8_t* tiles;
  const float* row_scales;  // Padded like the rows, or null.
  const uint8_t* codebook;  // The magnitudes of a codebook format, or null.
  int rows;
  int steps;  // Tiles along a row.
  int tile_bytes;
  float scale;
  Format format;        // Formats whose tiles decode alike share one value.
  uint16_t levels[16];  // As bfloat16, for the formats that look their codes up.

  NIBBLE_HOST_DEVICE int bands() const { return ceil_div(rows, kBandRows); }
  NIBBLE_HOST_DEVICE int band_tiles(int band) const {
    const int left = round_up(rows, 64) / kTileRows - band * kBandTiles;
    return left < kBandTiles ? left : kBandTiles;
  }
  NIBBLE_HOST_DEVICE int stage_bytes(int band) const { return band_tiles(band) * tile_bytes; }
  NIBBLE_HOST_DEVICE int64_t stage_offset(int band, int step) const {
    return int64_t{band} * steps * kBandTiles * tile_bytes + step * stage_bytes(band);
  }
  NIBBLE_HOST_DEVICE int64_t bytes() const { return stage_offset(bands() - 1, steps); }
};

}  // namespace nibble::cuda
