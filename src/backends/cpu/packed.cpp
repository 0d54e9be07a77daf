#include "backends/cpu/packed.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/faults.h"
#include "core/parallel.h"

namespace nibble::cpu {
namespace {

// One row's share of a panel, in which every field is repeated for all rows before the next begins.
class Lane {
 public:
  Lane(uint8_t* panel, int panel_rows, int row) : panel_(panel), panel_rows_(panel_rows), row_(row) {}

  // `start` counts the bytes that one row has before the field.
  template <typename T>
  void put(int64_t start, T value) const {
    std::memcpy(panel_ + start * panel_rows_ + row_ * sizeof(T), &value, sizeof(T));
  }

 private:
  uint8_t* panel_;
  int panel_rows_;
  int row_;
};

// The words of the unit that starts at weight `first` of a file's block.
template <typename F>
[[gnu::always_inline]] inline auto unit_words(const typename F::Block& block, int first) {
  constexpr int kBits = packing_of<F>().bits;
  std::array<uint32_t, kBits> words = {};
  if constexpr (CodebookFormat<F> && kBits == 8) {
    for (int i = 0; i < kUnitCols; ++i) {
      words[i / 4] |= static_cast<uint32_t>(F::signed_magnitude(block, first + i) + kLevelBias) << i % 4 * 8;
    }
  } else if constexpr (CodebookFormat<F>) {
    for (int vector = 0; vector < 4; ++vector) {
      words[0] |= static_cast<uint32_t>(F::index(block, first / 8 + vector)) << 8 * vector;
      words[1] |= static_cast<uint32_t>(F::signs(block, first / 8 + vector)) << 8 * vector;
    }
  } else {
    static constexpr auto kPieces = pieces_of(kBits);
#pragma GCC unroll 8
    for (int quad = 0; quad < kUnitQuads; ++quad) {
      uint32_t codes = 0;
#pragma GCC unroll 4
      for (int i = 0; i < kQuadCols; ++i) {
        codes |= static_cast<uint32_t>(F::code(block, first + quad * kQuadCols + i)) << 8 * i;
      }
#pragma GCC unroll 3
      for (const Piece& piece : kPieces[quad]) words[piece.vector] |= (codes & piece.mask * 0x01010101U) << piece.shift;
    }
  }
  return words;
}

// The scale fields of the group that starts at weight `first` of a file's block, the first in the low bits.
template <typename F>
uint32_t group_fields(const typename F::Block& block, int first) {
  constexpr Packing kPacking = packing_of<F>();
  const int group = first / F::kGroup;
  if constexpr (HasOffsets<F> && !HasFactors<F>) {
    return block.d.bits | uint32_t{block.dmin.bits} << 16;
  } else if constexpr (HasOffsets<F>) {
    return F::factor(block, group) | F::offset_factor(block, group) << kPacking.field_bits;
  } else if constexpr (HasFactors<F>) {
    return static_cast<uint8_t>(F::factor(block, group));
  } else if constexpr (kPacking.scales == Scales::kE4m3) {
    return block.d[group].bits;
  } else {
    return block.d.bits;
  }
}

template <typename F>
void pack_block(const typename F::Block* row, int cols, int from, const Lane& lane, int to) {
  constexpr Packing kPacking = packing_of<F>();
  const int64_t start = kPacking.block_start(to);
  const unsigned first = from * kBlockCols;
  const int count = std::min<int>(kBlockCols, cols - first);
  if constexpr (FloatFormat<F>) {
    for (int i = 0; i < count; ++i) lane.put(start + i * sizeof(*row), row[first + i]);
  } else {
    if constexpr (HasFactors<F>) lane.put(kPacking.tile_start(to), Half::from(row[first / F::kWeights].d.value()));
    if constexpr (HasOffsets<F> && HasFactors<F>)
      lane.put(kPacking.tile_start(to) + sizeof(Half), row[first / F::kWeights].dmin);

    uint64_t fields = 0;
    for (int group = 0; group < count / F::kGroup; ++group) {
      const unsigned col = first + group * F::kGroup;
      fields |= uint64_t{group_fields<F>(row[col / F::kWeights], col % F::kWeights)}
                << kPacking.field(group) * kPacking.field_bits;
    }
    using Word = std::conditional_t<kPacking.field_bits == 16, uint16_t, uint8_t>;
    for (int byte = 0; byte < kPacking.field_bytes(); byte += sizeof(Word)) {
      lane.put(start + byte, static_cast<Word>(fields >> 8 * byte));
    }

    int64_t next = start + kPacking.field_bytes();
    for (unsigned unit = first / kUnitCols; unit < (first + count) / kUnitCols; ++unit) {
      constexpr unsigned kUnits = F::kWeights / kUnitCols;
      for (const uint32_t word : unit_words<F>(row[unit / kUnits], unit % kUnits * kUnitCols)) {
        lane.put(next, word);
        next += sizeof(word);
      }
    }
  }
}

int source_block(int block, int blocks) {
  const int tile = block / kTileBlocks;
  if (injected("swapped_superblocks") && blocks >= 3 * kTileBlocks && (tile == 1 || tile == 2)) {
    return block + (tile == 1 ? kTileBlocks : -kTileBlocks);
  }
  return block;
}

int64_t target_panel(int64_t panel, int panels) {
  return injected("tile_index_bit") && (panel ^ 1) < panels ? panel ^ 1 : panel;
}

}  // namespace

Packing packing_of(Format format) {
  return visit_format(format, []<typename F> { return packing_of<F>(); });
}

LevelTable level_table(Format format, const Header& header) {
  return visit_format(format, [&]<typename F> {
    LevelTable table = {.fits_int8 = !FloatFormat<F>};
    if constexpr (CodebookFormat<F>) table.unit = F::kUnit;
    if constexpr (packing_of<F>().levels == Levels::kTable) {
      // NVFP4's levels are halves, and IQ4's are whole.
      constexpr float kDenominator = HasGrids<F> ? 127 : F::kFormat == Format::kNvfp4 ? 2 : 1;
      table.unit = 1 / kDenominator;
      for (int code = 0; code < 1 << F::kBits; ++code) {
        const float level = F::level(code, header);
        table.exact[code] = level;
        table.biased[code] = static_cast<uint8_t>(std::lrint(level * kDenominator) + kLevelBias);
        if (level != 0 && std::abs(level) * kDenominator < 1) table.fits_int8 = false;
      }
    }
    return table;
  });
}

int64_t Packed::bytes(const Weight& weight, int lanes) {
  return round_up(weight.rows(), kPanelVectors * lanes) * packing_of(weight.format).row_bytes(weight.cols());
}

Packed::Packed(const Matrix& matrix, int lanes)
    : format(matrix.format),
      header(matrix.header),
      table(level_table(format, header)),
      rows(static_cast<int>(matrix.rows)),
      cols(static_cast<int>(matrix.cols)),
      panels(ceil_div(rows, kPanelVectors * lanes)),
      panel_bytes(packing_of(format).row_bytes(cols) * kPanelVectors * lanes),
      row_scales(matrix.row_scales),
      memory(panels * panel_bytes, host::Buffer::Pages::kHuge) {
  const int panel_rows = kPanelVectors * lanes;
  const int blocks = ceil_div(cols, kBlockCols);
  if (format == Format::kFp8) row_scales.resize(int64_t{panels} * panel_rows, 1);
  if (format == Format::kGqh2C) header = {};

  const auto pack_panel = [&]<typename F>(int64_t panel) {
    uint8_t* out = memory.data<uint8_t>() + target_panel(panel, panels) * panel_bytes;
    const int count = std::min<int>(panel_rows, rows - panel * panel_rows);
    const uint8_t* first_row = matrix.row(panel * panel_rows);
    const int64_t row_bytes = matrix.row_bytes();
    for (int block = 0; block < blocks; ++block) {
      for (int row = 0; row < count; ++row) {
        const Lane lane(out, panel_rows, row);
        pack_block<F>(blocks_at<F>(first_row + row * row_bytes), cols, source_block(block, blocks), lane, block);
      }
    }
  };
  // A task is about a huge page, so that threads seldom fault on the same one.
  parallel_for(panels, 1 + (2 << 20) / panel_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      visit_format(format, [&]<typename F> { pack_panel.template operator()<F>(panel); });
    }
  });
}

}  // namespace nibble::cpu
