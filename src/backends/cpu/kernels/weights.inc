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

// Without VNNI, x86 multiplies bytes into 16-bit sums of pairs, which full bytes would overflow.
constexpr bool kPairwise = HWY_TARGET == HWY_AVX2;

// What the multiplication needs to know of a block's levels, which are unsigned bytes.
struct Operand {
  int group;
  bool offsets;
  int bias;  // What has been added to each level.
  int bits;  // That a byte may use.
};

constexpr Operand operand_of(const Packing& packing) {
  if (kPairwise && packing.levels == Levels::kInteger)
    return {packing.group, packing.offsets, packing.zero, packing.bits};
  return {packing.group, packing.offsets, packing.offsets ? 0 : kLevelBias, 8};
}

// One block of a panel where it lies, decoded as it is read.
template <Packing kPacking>
class PackedBlock {
 public:
  static constexpr Operand kOperand = operand_of(kPacking);

  // `table` has a byte for each code, in every 16 bytes.
  HWY_INLINE PackedBlock(const uint8_t* panel, unsigned block, const Header& header, Bytes table)
      : head_(panel + kPacking.tile_start(block) * kPanelRows),
        fields_(panel + kPacking.block_start(block) * kPanelRows),
        header_(header),
        table_(table) {}

  HWY_INLINE void prefetch_ahead() const {
    prefetch(fields_ + kAheadBytes, (kPacking.block_bytes() + kPacking.head_bytes()) * kPanelRows);
  }

  HWY_INLINE Bytes levels(int quad, int half) const {
    if constexpr (kPacking.levels == Levels::kCodebook) {
      return codebook_levels(quad, half);
    } else if constexpr (kPacking.levels == Levels::kTable) {
      return hn::TableLookupBytes(table_, codes(quad, half));
    } else {
      return codes(quad, half) + hn::Set(kU8, kOperand.bias - kPacking.zero);
    }
  }

  HWY_INLINE Reals scale(int group, int half) const {
    const int index = kPacking.field(group);
    if constexpr (kPacking.scales == Scales::kFactor) {
      return load_half(head_, 0, half) * factor(index, half);
    } else if constexpr (kPacking.scales == Scales::kRatio) {
      return load_half(head_, 0, half) * all(header_.scale) * fifteenths(factor(index, half));
    } else if constexpr (kPacking.scales == Scales::kHalf) {
      return load_half(fields_, index, half);
    } else if constexpr (kPacking.scales == Scales::kPower) {
      const Ints exponent = hn::PromoteTo(kI32, load_narrow<uint8_t>(fields_ + place(index, half)));
      const Ints normal = hn::ShiftLeft<23>(exponent - hn::Set(kI32, 1));
      return hn::BitCast(kF32, hn::Max(normal, hn::ShiftLeft<21>(exponent + hn::Set(kI32, 1))));
    } else {
      const Reals d = load_e4m3(fields_ + place(index, half));
      return header_.divides ? d / all(header_.scale) : d * all(header_.scale);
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

  HWY_INLINE Bytes codes(int quad, int half) const {
    Bytes codes = hn::Zero(kU8);
    NIBBLE_UNROLLED(index, 3) {
      const Piece piece = kPieces[quad % kUnitQuads][index];
      const auto shifted = hn::ShiftRightSame(hn::BitCast(kU16, unit_vector(quad, piece.vector, half)), piece.shift);
      codes = codes | (hn::BitCast(kU8, shifted) & hn::Set(kU8, piece.mask));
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
    const Bytes bias = hn::Set(kU8, kLevelBias);
    return hn::IfThenElse(negative, bias - magnitudes, bias + magnitudes);
  }

  const uint8_t* head_;
  const uint8_t* fields_;
  Header header_;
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
HWY_NOINLINE void open(const Packed& weights, int panel, int block, const uint8_t* table, OpenBlock& __restrict out) {
  const PackedBlock<kPacking> packed(weights.panel(panel), block, weights.header, hn::LoadDup128(kU8, table));
  packed.prefetch_ahead();
  for (int half = 0; half < kPanelVectors; ++half) {
    NIBBLE_UNROLLED(quad, kBlockQuads) { out.quads[quad][half] = packed.levels(quad, half); }
    NIBBLE_UNROLLED(group, kBlockCols / kPacking.group) {
      out.scales[group][half] = packed.scale(group, half);
      if constexpr (kPacking.offsets) out.offsets[group][half] = packed.offset(group, half);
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
      NIBBLE_UNROLLED(i, kQuadCols) {
        const Ints byte = hn::ShiftRightSame(hn::BitCast(kI32, block.quads[quad][half]), 8 * i) & hn::Set(kI32, 0xff);
        float* to = out.weights[quad * kQuadCols + i] + half * kLanes;
        if constexpr (kTable) {
          store(look_up(table.exact.data(), byte) * scale, to);
        } else if constexpr (kOffsets) {
          store(hn::ConvertTo(kF32, byte) * scale - block.offsets[group][half], to);
        } else {
          store(hn::ConvertTo(kF32, byte - hn::Set(kI32, operand.bias)) * all(table.unit) * scale, to);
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
    static constexpr uint8_t kCodes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    OpenBlock opened;
    open<kPacking>(weights, panel, block, kCodes, opened);
    widen_open<kPacking.levels == Levels::kTable, kPacking.offsets>(opened, operand_of(kPacking), weights.table, out);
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
