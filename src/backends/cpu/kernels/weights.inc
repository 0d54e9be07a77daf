// From the layout of packed.h to levels, scales and floats. A `half` is one of a panel's two vectors of rows.

constexpr int kPanelRows = kPanelVectors * kLanes;
constexpr int kBlockQuads = kBlockCols / kQuadCols;

// An E4M3 number's bits, moved to their places in a float16, are a 256th of its value.
HWY_INLINE Reals load_e4m3(const uint8_t* from) {
  const auto bytes = hn::PromoteTo(kNarrow<uint16_t>, load_narrow<uint8_t>(from));
  const auto magnitude = bytes & hn::Set(kNarrow<uint16_t>, 0x7f);
  const auto nan = magnitude == hn::Set(kNarrow<uint16_t>, 0x7f);
  const auto moved = hn::ShiftLeft<7>(hn::IfThenElse(nan, hn::Set(kNarrow<uint16_t>, 0xfc), magnitude));
  const auto half = hn::BitCast(kNarrow<hwy::float16_t>, hn::ShiftLeft<8>(bytes ^ magnitude) | moved);
  return hn::PromoteTo(kF32, half) * all(256);
}

// gqh_ratio without the division: 1/15 in two parts, of which the first has an exact product.
HWY_INLINE Reals fifteenths(Reals factor) {
  constexpr float kHigh = 0x1.111p-4F;
  constexpr float kLow = 1.0 / 15 - kHigh;
  static_assert([] {
    for (int r = 0; r < 16; ++r) {
      const auto fused = static_cast<float>(double{kLow} * r + kHigh * r);
      if (kLow * r + kHigh * r != gqh_ratio(r) || fused != gqh_ratio(r)) return false;
    }
    return true;
  }());
  return hn::MulAdd(factor, all(kLow), factor * all(kHigh));
}

// VNNI multiplies unsigned levels by signed values, and comes with a shuffle of 64 bytes.
constexpr bool kVnni = HWY_TARGET == HWY_AVX3_DL;
// AVX2 does the same into 16-bit sums of pairs. The other targets multiply signed levels.
constexpr bool kPairwise = HWY_TARGET == HWY_AVX2;

// What the multiplication needs to know of a block's levels.
struct Operand {
  int group;
  bool offsets;
  int bias;  // What has been added to each level.
  int bits;  // That a byte may use.
};

constexpr Operand operand_of(const Packing& packing) {
  if (kPairwise && packing.levels == Levels::kInteger && packing.bits < 8) {
    return {packing.group, packing.offsets, packing.zero, packing.bits};
  }
  return {packing.group, packing.offsets, (kVnni || kPairwise) && !packing.offsets ? kLevelBias : 0, 8};
}

// The levels as the shuffle in PackedBlock takes them.
template <Packing kPacking>
HWY_INLINE Bytes level_bytes(const LevelTable& table) {
  const auto levels = kVnni ? hn::LoadU(kI8, table.rounded.data()) : hn::LoadDup128(kI8, table.rounded.data());
  return hn::BitCast(kU8, levels) + hn::Set(kU8, operand_of(kPacking).bias);
}

// One block of a panel where it lies, decoded as it is read.
template <Packing kPacking>
class PackedBlock {
 public:
  static constexpr Operand kOperand = operand_of(kPacking);

  HWY_INLINE PackedBlock(const uint8_t* panel, unsigned block, Bytes table)
      : head_(panel + kPacking.tile_start(block) * kPanelRows),
        fields_(panel + kPacking.block_start(block) * kPanelRows),
        table_(table) {}

  HWY_INLINE void prefetch_ahead() const {
    prefetch(fields_ + kAheadBytes, (kPacking.block_bytes() + kPacking.head_bytes()) * kPanelRows);
  }

  HWY_INLINE Bytes levels(int quad, int half) const {
    constexpr int kAdded = kOperand.bias - kPacking.zero;
    if constexpr (kPacking.levels == Levels::kCodebook) {
      return codebook_levels(quad, half);
    } else if constexpr (kVnni && kAdded != 0) {
      // The instruction reads six bits of each index, and the table repeats, so nothing needs masking.
      return hn::TableLookupLanes(table_, decltype(hn::IndicesFromVec(kU8, table_)){codes(quad, half).raw});
    } else {
      const Bytes code = codes(quad, half) & hn::Set(kU8, (1 << kPacking.bits) - 1);
      return kPacking.levels == Levels::kTable ? hn::TableLookupBytes(table_, code) : code + hn::Set(kU8, kAdded);
    }
  }

  // The scale without what all groups have in common, which is in Packed::multiplier.
  HWY_INLINE Reals scale(int group, int half) const {
    const int index = kPacking.field(group);
    if constexpr (kPacking.scales == Scales::kHalf) {
      return load_half(fields_, index, half);
    } else if constexpr (kPacking.scales == Scales::kPower) {
      const Ints exponent = hn::PromoteTo(kI32, load_narrow<uint8_t>(fields_ + place(index, half)));
      const Ints normal = hn::ShiftLeft<23>(exponent - hn::Set(kI32, 1));
      return hn::BitCast(kF32, hn::Max(normal, hn::ShiftLeft<21>(exponent + hn::Set(kI32, 1))));
    } else if constexpr (kPacking.scales == Scales::kE4m3) {
      return load_e4m3(fields_ + place(index, half));
    } else if constexpr (kPacking.scales == Scales::kOdd) {
      return load_half(head_, 0, half) * (factor(index, half) + all(0.5F));
    } else {
      return load_half(head_, 0, half) * factor(index, half);
    }
  }

  // With the bits that the format specifies.
  HWY_INLINE Reals whole_scale(int group, int half, const Header& header) const {
    if constexpr (kPacking.scales == Scales::kRatio) {
      return load_half(head_, 0, half) * all(header.scale) * fifteenths(factor(group, half));
    } else if constexpr (kPacking.scales == Scales::kE4m3) {
      return header.divides ? scale(group, half) / all(header.scale) : scale(group, half) * all(header.scale);
    } else {
      return scale(group, half) * all(kPacking.scales == Scales::kOdd ? 2 : 1);
    }
  }

  HWY_INLINE Reals offset(int group, int half) const {
    if constexpr (kPacking.scales == Scales::kHalf) return hn::Neg(load_half(fields_, kPacking.field(group) + 1, half));
    return load_half(head_, 1, half) * factor(kPacking.field(group) + 1, half);
  }

 private:
  static constexpr auto kPieces = pieces_of(kPacking.bits);

  static constexpr int place(int field, int half) { return field * kPanelRows + half * kLanes; }

  HWY_INLINE static Reals load_half(const uint8_t* fields, int index, int half) {
    return load(reinterpret_cast<const hwy::float16_t*>(fields) + place(index, half));
  }

  HWY_INLINE Reals factor(int index, int half) const {
    if constexpr (kPacking.field_bits == 4) {
      const Ints pair = hn::PromoteTo(kI32, load_narrow<uint8_t>(fields_ + place(index / 2, half)));
      return hn::ConvertTo(kF32, index % 2 ? hn::ShiftRight<4>(pair) : pair & hn::Set(kI32, 15));
    } else {
      return hn::ConvertTo(kF32, hn::PromoteTo(kI32, load_narrow<int8_t>(fields_ + place(index, half))));
    }
  }

  // A vector of the unit that holds a quad.
  HWY_INLINE Bytes unit_vector(int quad, int vector, int half) const {
    const int index = quad / kUnitQuads * kPacking.bits + vector;
    return hn::LoadU(kU8, fields_ + kPacking.field_bytes() * kPanelRows + place(index, half) * kQuadCols);
  }

  // The bits above each code are arbitrary.
  HWY_INLINE Bytes codes(int quad, int half) const {
    Bytes codes = hn::Zero(kU8);
    NIBBLE_UNROLLED(index, 3) {
      const Piece piece = kPieces[quad % kUnitQuads][index];
      const auto words = hn::BitCast(kU16, unit_vector(quad, piece.vector, half));
      const Bytes shifted = hn::BitCast(kU8, hn::ShiftRightSame(words, piece.shift));
      if (piece.mask) codes = index == 0 ? shifted : hn::BitwiseIfThenElse(hn::Set(kU8, piece.mask), shifted, codes);
    }
    return codes;
  }

  HWY_INLINE Bytes codebook_levels(int quad, int half) const {
    const int byte = quad % kUnitQuads / 2;
    const int part = quad % 2;  // Of the codebook's eight magnitudes.
    const Ints row = hn::ShiftRightSame(hn::BitCast(kI32, unit_vector(quad, 0, half)), 8 * byte) & hn::Set(kI32, 0xff);
    const auto* codebook = reinterpret_cast<const int32_t*>(kGqh2Codebook) + part;
    const Bytes magnitudes = hn::BitCast(kU8, hn::GatherIndex(kI32, codebook, row + row));

    const auto spread = hn::Dup128VecFromValues(kI32, 0, 0x04040404, 0x08080808, 0x0c0c0c0c);
    const Bytes signs = hn::TableLookupBytes(unit_vector(quad, 1, half), hn::BitCast(kU8, spread) + hn::Set(kU8, byte));
    const auto negative = hn::TestBit(signs, hn::BitCast(kU8, hn::Set(kU32, 0x08040201U << 4 * part)));
    const Bytes bias = hn::Set(kU8, kOperand.bias);
    return hn::IfThenElse(negative, bias - magnitudes, bias + magnitudes);
  }

  const uint8_t* head_;
  const uint8_t* fields_;
  Bytes table_;
};

// A block that has been decoded once for many tokens. What multiplies it knows nothing of formats.
struct OpenBlock {
  HWY_INLINE Bytes levels(int quad, int half) const { return quads[quad][half]; }
  HWY_INLINE Reals scale(int group, int half) const { return scales[group][half]; }
  HWY_INLINE Reals offset(int group, int half) const { return offsets[group][half]; }

  Bytes quads[kBlockQuads][kPanelVectors];
  Reals scales[4][kPanelVectors];
  Reals offsets[4][kPanelVectors];
};

template <Packing kPacking>
HWY_NOINLINE void open(const uint8_t* panel, int block, Bytes table, OpenBlock& __restrict out) {
  const PackedBlock<kPacking> packed(panel, block, table);
  packed.prefetch_ahead();
  for (int half = 0; half < kPanelVectors; ++half) {
    NIBBLE_UNROLLED(quad, kBlockQuads) { out.quads[quad][half] = packed.levels(quad, half); }
    NIBBLE_UNROLLED(group, kBlockCols / kPacking.group) {
      out.scales[group][half] = packed.scale(group, half);
      if constexpr (kPacking.offsets) out.offsets[group][half] = packed.offset(group, half);
    }
  }
}

// Up to kTileBlocks blocks of a panel.
struct OpenTile {
  OpenBlock blocks[kTileBlocks];
  int count;
  Reals steps[kPanelVectors];  // Once it is folded, each row's one scale.
};

constexpr Operand kFolded = operand_of({.levels = Levels::kTable, .group = kBlockCols});

// Multiplies a group's levels by `ratio`, which is in 256ths and keeps them within ±127, and rounds. A weight that is
// not zero stays at least ±1, even if the ratio has rounded to zero and only `scale` can tell.
template <int kQuads>
HWY_INLINE void fold_group(Reals scale, Ints ratio, int group, int half, OpenBlock& block) {
  const auto factor = hn::BitCast(kU16, hn::DupEven(hn::BitCast(kI16, ratio)));
  const auto start = hn::Set(kU16, kFolded.bias << 8 | 0x80) - hn::ShiftLeft<7>(factor);  // Rounds, and moves the bias.
  const auto zero = hn::Set(kI8, static_cast<int8_t>(kFolded.bias));
  const auto negative = hn::BitCast(kI8, hn::VecFromMask(kF32, scale < all(0)));
  const auto nonzero = hn::BitCast(kI8, hn::VecFromMask(kF32, scale != all(0)));
  NIBBLE_UNROLLED(quad, kQuads) {
    Bytes& levels = block.quads[group * kQuads + quad][half];
    const auto pairs = hn::BitCast(kU16, levels ^ hn::Set(kU8, kFolded.bias ^ kLevelBias));
    const auto even = hn::ShiftRight<8>((pairs & hn::Set(kU16, 0xff)) * factor + start);
    const auto odd = hn::ShiftRight<8>(pairs) * factor + start;
    const auto folded = hn::BitCast(kI8, hn::BitwiseIfThenElse(hn::Set(kU16, 0xff), even, odd));
    const auto sign = hn::Clamp(hn::BitCast(kI8, levels) ^ zero, nonzero, hn::Neg(nonzero));
    levels = hn::BitCast(kU8, hn::IfThenElse(folded == zero, (sign ^ negative) + (zero - negative), folded));
  }
}

// Moves the groups' scales into their levels, which leaves each row one scale for the tile.
template <int kGroup>
HWY_NOINLINE void fold(int largest_level, OpenTile& tile) {
  constexpr int kGroups = kBlockCols / kGroup;
  for (int half = 0; half < kPanelVectors; ++half) {
    Ints largest = hn::Zero(kI32);
    for (const OpenBlock& block : std::span(tile.blocks, tile.count)) {
      NIBBLE_UNROLLED(group, kGroups) { largest = hn::Max(largest, magnitude_bits(block.scales[group][half])); }
    }
    tile.steps[half] = hn::BitCast(kF32, largest) * all(static_cast<float>(largest_level) / 127);
    const Reals gain = hn::Min(all(256) / tile.steps[half], all(std::numeric_limits<float>::max()));
    for (OpenBlock& block : std::span(tile.blocks, tile.count)) {
      for (int group = 0; group < kGroups; ++group) {
        const Reals scale = block.scales[group][half];
        fold_group<kGroup / kQuadCols>(scale, hn::NearestInt(scale * gain), group, half, block);
      }
    }
  }
}

// A block's weights with the float32 bits that their format specifies.
struct FloatBlock {
  alignas(kVectorBytes) float weights[kBlockCols][kPanelRows];
};

HWY_INLINE Reals look_up(const float* table, Ints index) {
  if constexpr (kLanes == 16) {
    return hn::TableLookupLanes(load(table), hn::IndicesFromVec(kF32, index));
  } else if constexpr (kLanes == 8) {
    return hn::TwoTablesLookupLanes(kF32, load(table), load(table + kLanes), hn::IndicesFromVec(kF32, index));
  } else {
    return hn::GatherIndex(kF32, table, index);
  }
}

// `block` holds codes in place of levels if kTable.
template <bool kTable, bool kOffsets>
HWY_NOINLINE void widen_open(const OpenBlock& block, Operand operand, const LevelTable& table,
                             FloatBlock& __restrict out) {
  for (int quad = 0; quad < kBlockQuads; ++quad) {
    const int group = quad * kQuadCols >> std::countr_zero<unsigned>(operand.group);
    NIBBLE_UNROLLED(half, kPanelVectors) {
      const Reals scale = block.scales[group][half];
      const Bytes bytes = block.quads[quad][half] + hn::Set(kU8, kTable || kOffsets ? 0 : kLevelBias - operand.bias);
      NIBBLE_UNROLLED(i, kQuadCols) {
        const Ints byte = hn::ShiftRightSame(hn::BitCast(kI32, bytes), 8 * i) & hn::Set(kI32, 0xff);
        float* to = out.weights[quad * kQuadCols + i] + half * kLanes;
        if constexpr (kTable) {
          store(look_up(table.exact.data(), byte) * scale, to);
        } else if constexpr (kOffsets) {
          store(hn::ConvertTo(kF32, byte) * scale - block.offsets[group][half], to);
        } else {
          store(hn::ConvertTo(kF32, byte - hn::Set(kI32, kLevelBias)) * all(table.unit) * scale, to);
        }
      }
    }
  }
}

template <typename F>
void widen(const Packed& weights, int panel, int block, FloatBlock& __restrict out) {
  constexpr Packing kPacking = packing_of<F>();
  if constexpr (FloatFormat<F>) {
    constexpr int kHalfBytes = kLanes * sizeof(typename F::Block);
    const uint8_t* from = weights.panel(panel) + kPacking.block_start(block) * kPanelRows;
    for (auto& column : out.weights) {
      prefetch(from + kAheadBytes, kPanelVectors * kHalfBytes);
      NIBBLE_UNROLLED(half, kPanelVectors) {
        float* to = column + half * kLanes;
        if constexpr (F::kFormat == Format::kFp8) {
          const Reals row_scale = load(&weights.row_scales[panel * kPanelRows + half * kLanes]);
          store(load_e4m3(from) * all(weights.header.scale) * row_scale, to);
        } else if constexpr (F::kFormat == Format::kBf16) {
          store(hn::PromoteTo(kF32, load_narrow<hwy::bfloat16_t>(from)), to);
        } else {
          store(load(reinterpret_cast<const std::conditional_t<kPacking.bits == 16, hwy::float16_t, float>*>(from)),
                to);
        }
        from += kHalfBytes;
      }
    }
  } else {
    constexpr bool kTable = kPacking.levels == Levels::kTable;
    const Bytes codes = hn::Iota(kU8, 0) & hn::Set(kU8, (1 << kPacking.bits) - 1);
    const Bytes table = kTable ? codes : level_bytes<kPacking>(weights.table);
    OpenBlock opened;
    open<kPacking>(weights.panel(panel), block, table, opened);
    const PackedBlock<kPacking> packed(weights.panel(panel), block, table);
    for (int half = 0; half < kPanelVectors; ++half) {
      NIBBLE_UNROLLED(group, kBlockCols / kPacking.group) {
        opened.scales[group][half] = packed.whole_scale(group, half, weights.header);
      }
    }
    widen_open<kTable, kPacking.offsets>(opened, operand_of(kPacking), weights.table, out);
  }
}

auto* widener(Format format) {
  return visit_format(format, []<typename F> { return &widen<F>; });
}

void read_row(const Packed& weights, int row, float* out) {
  FloatBlock block;
  for (int first = 0; first < weights.cols; first += kBlockCols) {
    widener(weights.format)(weights, row / kPanelRows, first / kBlockCols, block);
    for (int i = 0; i < std::min(kBlockCols, weights.cols - first); ++i)
      out[first + i] = block.weights[i][row % kPanelRows];
  }
}
