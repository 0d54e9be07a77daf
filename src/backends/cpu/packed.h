// The layout in which the kernels read weights.
//
// Rows lie across the lanes of a vector, so a group's scales apply to a whole vector and no sum crosses lanes. A
// *panel* is two vectors' worth of rows, and is contiguous. Along the columns it is cut into
//
//   tiles of 256    each row's float16 `d`, and then its `dmin`, if the format has factors; then the blocks
//   blocks of 64    the scale fields of the block's groups, each for all rows; then two units
//   units of 32     `bits` pairs of vectors, whose bytes hold the codes of eight quads
//   quads of 4      what one 32-bit lane multiplies and sums in one instruction
//
// A block of a float format is its 64 columns, each for all rows. Rows and columns are padded with zero bytes to whole
// panels and blocks.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "backends/host/memory.h"
#include "formats/blocks.h"
#include "formats/matrix.h"

namespace nibble::cpu {

constexpr int kPanelVectors = 2;
constexpr int kTileCols = 256;
constexpr int kBlockCols = 64;
constexpr int kUnitCols = 32;
constexpr int kQuadCols = 4;
constexpr int kTileBlocks = kTileCols / kBlockCols;
constexpr int kUnitQuads = kUnitCols / kQuadCols;

// x86's dot products take one unsigned operand, so they multiply a signed level as level + kLevelBias.
constexpr int kLevelBias = 128;

// How a code becomes a level.
enum class Levels : uint8_t {
  kFloat,     // There are no codes.
  kInteger,   // code − zero.
  kTable,     // One of up to 16.
  kCodebook,  // A unit is four codebook indices and four bytes of signs.
};

// What a group stores of its scale.
enum class Scales : uint8_t {
  kFactor,  // A multiplier of d; with offsets, one of dmin follows.
  kOdd,     // Half of an odd multiplier of d, rounded down.
  kRatio,   // Fifteenths of d times the header's scale.
  kHalf,    // The scale itself; with offsets, the negated offset follows.
  kPower,   // A PowerOfTwo.
  kE4m3,    // A multiplier of the header's scale.
};

// All that the kernels know of a format. They are templates over this value.
struct Packing {
  Levels levels = Levels::kFloat;
  int bits = 0;
  int zero = 0;
  int group = kBlockCols;
  Scales scales = Scales::kHalf;
  int field_bits = 0;
  bool offsets = false;

  constexpr int groups() const { return kBlockCols / group; }
  constexpr int field(int group_index) const { return offsets ? 2 * group_index : group_index; }

  // These are for one row.
  constexpr int head_bytes() const { return scales > Scales::kRatio ? 0 : offsets ? 4 : 2; }
  constexpr int field_bytes() const { return field(groups()) * field_bits / 8; }
  constexpr int block_bytes() const { return field_bytes() + kBlockCols * bits / 8; }
  constexpr int64_t tile_start(int64_t block) const {
    return block / kTileBlocks * (head_bytes() + kTileBlocks * block_bytes());
  }
  constexpr int64_t block_start(int64_t block) const {
    return (block / kTileBlocks + 1) * head_bytes() + block * block_bytes();
  }
  constexpr int64_t row_bytes(int64_t cols) const { return block_start((cols - 1) / kBlockCols) + block_bytes(); }
};

template <typename F>
constexpr Packing packing_of() {
  if constexpr (FloatFormat<F>) {
    return {.bits = 8 * sizeof(typename F::Block)};
  } else if constexpr (F::kFormat == Format::kGqh2C) {
    return {Levels::kCodebook, 2, 0, F::kGroup, Scales::kRatio, 4};
  } else if constexpr (CodebookFormat<F>) {
    // IQ2 has three magnitudes and IQ3 eight. A code for each weight takes more room than an index for each vector,
    // but a shuffle is a dozen times as fast as a gather.
    return {Levels::kTable, F::kVector == 8 ? 3 : 4, 0, F::kGroup, Scales::kOdd, 4};
  } else {
    Packing packing = {Levels::kTable, F::kBits, 0, F::kGroup, Scales::kHalf, 16, HasOffsets<F>};
    if constexpr (HasIntegerLevels<F>) {
      packing.levels = Levels::kInteger;
      packing.zero = F::kZero;
    }
    if constexpr (HasFactors<F>) {
      packing.scales = HasGrids<F> ? Scales::kRatio : Scales::kFactor;
      packing.field_bits = F::kMinFactor == 0 && F::kMaxFactor < 16 ? 4 : 8;
    } else if constexpr (F::kFormat == Format::kNvfp4 || F::kFormat == Format::kMxfp4) {
      packing.scales = F::kFormat == Format::kNvfp4 ? Scales::kE4m3 : Scales::kPower;
      packing.field_bits = 8;
    }
    return packing;
  }
}

Packing packing_of(Format format);

// Some bits of a quad's codes: those under `mask` once each byte of the unit's vector `vector` is shifted right.
struct Piece {
  int vector = 0;
  int shift = 0;
  uint8_t mask = 0;
};

// Where a unit keeps each quad. Every byte takes as many whole codes as fit, and the bits left over at the top of the
// bytes, read in order, are the remaining codes. Most quads then cost one shift and one mask.
constexpr auto pieces_of(int bits) {
  std::array<std::array<Piece, 3>, kUnitQuads> pieces = {};
  const int whole = 8 / bits;
  const int spare = 8 % bits;
  for (int quad = 0; quad < whole * bits; ++quad) {
    pieces[quad][0] = {quad / whole, quad % whole * bits, static_cast<uint8_t>((1 << bits) - 1)};
  }
  for (int bit = 0; bit < spare * bits; ++bit) {
    const int vector = bit / spare;
    Piece& piece = pieces[whole * bits + bit / bits][vector - bit / bits * bits / spare];
    piece.vector = vector;
    piece.shift = whole * bits + bit % spare - bit % bits;
    piece.mask |= 1 << bit % bits;
  }
  return pieces;
}

// A format's levels, exactly and as the integer routes multiply them.
struct LevelTable {
  std::array<float, 16> exact = {};
  std::array<int8_t, 64> rounded = {};  // level / unit, for the code in the low bits of the index.
  int largest = 0;                      // Of the magnitudes of level / unit, if the format folds.
  float unit = 1;
  bool fits_int8 = false;  // No level is under a 127th of the largest, so none rounds to zero.
  bool folds = false;      // Levels are looked up, and so cost a whole byte whether or not their scales are in them.
};

LevelTable level_table(Format format, const Header& header);

struct Packed {
  // `lanes` is the number of floats in the target's vector.
  Packed(const Matrix& matrix, int lanes);

  static int64_t bytes(const Weight& weight, int lanes);

  const uint8_t* panel(int64_t index) const { return memory.data<uint8_t>() + index * panel_bytes; }

  Format format;
  Header header;
  LevelTable table;
  float multiplier;  // What the integer routes leave out until the end: the levels' unit, and the header's scale.
  int rows;
  int cols;
  int panels;
  int64_t panel_bytes;
  std::vector<float> row_scales;  // FP8 only: one for each row of each panel.
  host::Buffer memory;
};

}  // namespace nibble::cpu
