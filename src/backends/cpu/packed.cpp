#include "backends/cpu/packed.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>
#include <span>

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

// IQ2 and IQ3 as formats of levels: a code is the rank of a weight's magnitude, with its sign in the top bit.
template <typename F>
struct Ranks {
  static constexpr int kSignBit = packing_of<F>().bits - 1;

  Ranks() {
    const std::span codebook(F::codebook(), F::kRows * F::kVector);
    const std::set<uint8_t> distinct(codebook.begin(), codebook.end());
    std::ranges::copy(distinct, magnitudes.begin());
    for (size_t i = 0; i < codebook.size(); ++i) {
      const auto rank = static_cast<uint32_t>(std::ranges::find(magnitudes, codebook[i]) - magnitudes.begin());
      quads[i / kQuadCols] |= rank << i % kQuadCols * 8;
    }
  }

  float level(int code) const {
    return magnitudes[bits(code, 0, kSignBit)] * (code >> kSignBit ? -F::kUnit : F::kUnit);
  }

  uint32_t quad_codes(const typename F::Block& block, unsigned first) const {
    const uint32_t signs = bits(F::signs(block, first / 8), first % 8, kQuadCols);
    const uint32_t sign_bytes = signs * 0x00204081U & 0x01010101U;
    const unsigned start = F::index(block, first / F::kVector) * F::kVector + first % F::kVector;
    return quads[start / kQuadCols] | sign_bytes << kSignBit;
  }

  std::array<uint8_t, 1 << kSignBit> magnitudes = {};
  std::array<uint32_t, F::kRows* F::kVector / kQuadCols> quads = {};  // The codebook, with a byte for each rank.
};

template <typename F>
const Ranks<F> kRanks;

// A byte for each of the four weights from `first`.
template <typename F>
[[gnu::always_inline]] inline uint32_t quad_codes(const typename F::Block& block, int first) {
  if constexpr (CodebookFormat<F>) {
    return kRanks<F>.quad_codes(block, first);
  } else {
    uint32_t codes = 0;
#pragma GCC unroll 4
    for (int i = 0; i < kQuadCols; ++i) codes |= static_cast<uint32_t>(F::code(block, first + i)) << 8 * i;
    return codes;
  }
}

// The words of the unit that starts at weight `first` of a file's block.
template <typename F>
[[gnu::always_inline]] inline auto unit_words(const typename F::Block& block, int first) {
  constexpr int kBits = packing_of<F>().bits;
  std::array<uint32_t, kBits> words = {};
  if constexpr (packing_of<F>().levels == Levels::kCodebook) {
    for (int vector = 0; vector < 4; ++vector) {
      words[0] |= static_cast<uint32_t>(F::index(block, first / 8 + vector)) << 8 * vector;
      words[1] |= static_cast<uint32_t>(F::signs(block, first / 8 + vector)) << 8 * vector;
    }
  } else {
    static constexpr auto kPieces = pieces_of(kBits);
#pragma GCC unroll 8
    for (int quad = 0; quad < kUnitQuads; ++quad) {
      const uint32_t codes = quad_codes<F>(block, first + quad * kQuadCols);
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
    return static_cast<uint8_t>(F::factor(block, group) / (kPacking.scales == Scales::kOdd ? 2 : 1));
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

template <typename F>
constexpr float denominator_of() {
  if constexpr (CodebookFormat<F>) return 1 / F::kUnit;
  return HasGrids<F> ? 127 : F::kFormat == Format::kNvfp4 ? 2 : 1;  // NVFP4's levels are halves.
}

template <typename F>
float level_of(int code, const Header& header) {
  if constexpr (CodebookFormat<F>) {
    return kRanks<F>.level(code);
  } else {
    return F::level(code, header);
  }
}

// What PackedBlock::scale leaves out.
float matrix_scale(Scales scales, const Header& header) {
  switch (scales) {
    case Scales::kOdd: return 2;
    case Scales::kRatio: return header.scale / 15;
    case Scales::kE4m3: return header.divides ? 1 / header.scale : header.scale;
    default: return 1;
  }
}

}  // namespace

Packing packing_of(Format format) {
  return visit_format(format, []<typename F> { return packing_of<F>(); });
}

LevelTable level_table(Format format, const Header& header) {
  return visit_format(format, [&]<typename F> {
    constexpr Packing kPacking = packing_of<F>();
    constexpr float kDenominator = denominator_of<F>();
    LevelTable table = {.unit = 1 / kDenominator,
                        .fits_int8 = !FloatFormat<F>,
                        .folds = kPacking.levels == Levels::kTable || kPacking.levels == Levels::kCodebook};
    if constexpr (kPacking.levels == Levels::kCodebook) {
      table.largest = std::ranges::max(std::span(F::codebook(), F::kRows * F::kVector));
    } else if constexpr (kPacking.bits < 8) {
      for (size_t index = 0; index < table.rounded.size(); ++index) {
        const float level = level_of<F>(bits(index, 0, kPacking.bits), header);
        if (index < table.exact.size()) table.exact[index] = level;
        table.rounded[index] = static_cast<int8_t>(std::lrint(level * kDenominator));
        table.largest = std::max(table.largest, std::abs(table.rounded[index]));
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
      header(format == Format::kGqh2C ? Header{} : matrix.header),
      table(level_table(format, header)),
      multiplier(table.unit * matrix_scale(packing_of(format).scales, header)),
      rows(static_cast<int>(matrix.rows)),
      cols(static_cast<int>(matrix.cols)),
      panels(ceil_div(rows, kPanelVectors * lanes)),
      panel_bytes(packing_of(format).row_bytes(cols) * kPanelVectors * lanes),
      row_scales(matrix.row_scales),
      memory(panels * panel_bytes, host::Buffer::Pages::kHuge) {
  const int panel_rows = kPanelVectors * lanes;
  const int blocks = ceil_div(cols, kBlockCols);
  if (format == Format::kFp8) row_scales.resize(int64_t{panels} * panel_rows, 1);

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
