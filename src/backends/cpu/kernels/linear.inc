// The linear operator. Every method adds a row's blocks in order, one lane at a time, so how panels and tokens are
// shared out or tiled cannot change a bit.

// `x` has a whole block.
HWY_INLINE void quantise_block(const float* x, InputBlock& block) {
  constexpr int kVectors = kBlockCols / kLanes;
  Ints largest_bits = hn::Zero(kI32);
  NIBBLE_UNROLLED(vector, kVectors) {
    const Reals values = load(x + vector * kLanes);
    largest_bits = hn::Max(largest_bits, magnitude_bits(values));
    // Once each pair of values adds up to at most 128, its products with any two bytes add up to a 16-bit number.
    if constexpr (kPairwise) largest_bits = hn::Max(largest_bits, magnitude_bits(values + hn::Reverse2(kF32, values)));
  }
  const auto largest = std::bit_cast<float>(hn::ReduceMax(kI32, largest_bits));
  const Reals multiplier = all(std::min(127 / largest, std::numeric_limits<float>::max()));
  block.scale = largest / 127;

  uint64_t octets[kBlockCols / 8];  // The sums of eight values, each raised by 128.
  NIBBLE_UNROLLED(part, kBlockCols / kVectorBytes) {
    const int first = part * kVectorBytes;
    Ints rounded[4];
    NIBBLE_UNROLLED(vector, 4) { rounded[vector] = hn::NearestInt(load(x + first + vector * kLanes) * multiplier); }
    const auto values = hn::OrderedDemote2To(kI8, hn::OrderedDemote2To(kI16, rounded[0], rounded[1]),
                                             hn::OrderedDemote2To(kI16, rounded[2], rounded[3]));
    hn::StoreU(values, kI8, block.values + first);
    hn::StoreU(hn::SumsOf8(hn::BitCast(kU8, values) ^ hn::Set(kU8, 128)), hn::ScalableTag<uint64_t>(),
               octets + first / 8);
  }
  NIBBLE_UNROLLED(quarter, 4) {
    const auto raised = static_cast<int32_t>(octets[2 * quarter] + octets[2 * quarter + 1]);
    block.corrections[3 + quarter] = -kLevelBias * (raised - 16 * 128);
  }
  for (const int i : {2, 1, 0}) block.corrections[i] = block.corrections[2 * i + 1] + block.corrections[2 * i + 2];
}

void quantise(const float* x, int cols, InputBlock* blocks, int64_t block_stride) {
  for (; cols >= kBlockCols; cols -= kBlockCols, x += kBlockCols, blocks += block_stride) quantise_block(x, *blocks);
  if (cols == 0) return;
  float padded[kBlockCols] = {};
  std::copy_n(x, cols, padded);
  quantise_block(padded, *blocks);
}

// Makes the compiler finish a sum here. GCC otherwise defers a chain of integer additions and spills all their terms.
template <typename V>
HWY_INLINE V settled(V sum) {
#if HWY_TARGET == HWY_AVX2
  asm volatile("" : "+x"(sum.raw));
#endif
  return sum;
}

// The exact dot product of one group's levels, less their bias, with a token's values.
template <Operand kOperand>
class GroupDot {
 public:
  HWY_INLINE void start(int32_t correction) {
    constexpr int kShift = 7 - std::countr_zero<uint8_t>(kOperand.bias) % 8;
    sum_ = kOperand.bias == 0 ? hn::Zero(kI32) : hn::ShiftRight<kShift>(hn::Set(kI32, correction));
  }

  // `index` counts the quads of the group.
  HWY_INLINE void add(int index, Bytes levels, hn::Vec<decltype(kI8)> values) {
    if constexpr (kVnni) {
      sum_ = hn::SumOfMulQuadAccumulate(kI32, levels, values, sum_);
    } else if constexpr (!kPairwise) {
      sum_ = hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(kI8, levels), values, sum_);
    } else {
      const auto pairs = hn::SatWidenMulPairwiseAdd(kI16, levels, values);
      pairs_ = index % kRun == 0 ? pairs : settled(pairs_ + pairs);
      if ((index + 1) % kRun == 0) sum_ = settled(sum_ + hn::WidenMulPairwiseAdd(kI32, pairs_, hn::Set(kI16, 1)));
    }
  }

  HWY_INLINE Reals result() const { return hn::ConvertTo(kF32, sum_); }

 private:
  // The quads whose pairs fit 16 bits together.
  static constexpr int kRun = std::min(256 >> kOperand.bits, kOperand.group / kQuadCols);

  Ints sum_;
  hn::Vec<decltype(kI16)> pairs_;
};

template <Operand kOperand, int kTokens, typename Block>
HWY_INLINE void dot_group(const Block& weights, int group, const InputBlock* inputs,
                          GroupDot<kOperand> (&dots)[kTokens][kPanelVectors]) {
  constexpr int kGroupQuads = kOperand.group / kQuadCols;
  NIBBLE_UNROLLED(token, kTokens) {
    NIBBLE_UNROLLED(half, kPanelVectors) { dots[token][half].start(inputs[token].correction(kOperand.group, group)); }
  }
  NIBBLE_UNROLLED(index, kGroupQuads) {
    const int quad = group * kGroupQuads + index;
    const Bytes levels[kPanelVectors] = {weights.levels(quad, 0), weights.levels(quad, 1)};
    NIBBLE_UNROLLED(token, kTokens) {
      int32_t word;
      std::memcpy(&word, inputs[token].values + quad * kQuadCols, sizeof(word));
      const auto values = hn::BitCast(kI8, hn::Set(kI32, word));
      NIBBLE_UNROLLED(half, kPanelVectors) { dots[token][half].add(index, levels[half], values); }
    }
  }
}

// sums += one group of weights · the tokens' inputs.
template <Operand kOperand, int kTokens, typename Block>
HWY_INLINE void multiply_group(const Block& weights, int group, const InputBlock* inputs,
                               Reals (&sums)[kTokens][kPanelVectors]) {
  GroupDot<kOperand> dots[kTokens][kPanelVectors];
  dot_group(weights, group, inputs, dots);
  NIBBLE_UNROLLED(half, kPanelVectors) {
    const Reals scale = weights.scale(group, half);
    NIBBLE_UNROLLED(token, kTokens) {
      Reals& sum = sums[token][half];
      sum = hn::MulAdd(dots[token][half].result(), scale, sum);
      if constexpr (kOperand.offsets) {
        const Reals correction = hn::ConvertTo(kF32, hn::Set(kI32, inputs[token].correction(kOperand.group, group)));
        sum = hn::MulAdd(weights.offset(group, half) * all(1.0F / kLevelBias), correction, sum);
      }
    }
  }
}

template <Operand kOperand, int kTokens, typename Block>
HWY_INLINE void multiply_block(const Block& weights, const InputBlock* inputs, float* __restrict sums) {
  constexpr int kGroups = kBlockCols / kOperand.group;
  Reals unscaled[kTokens][kPanelVectors];
  NIBBLE_UNROLLED(token, kTokens) { unscaled[token][0] = unscaled[token][1] = all(0); }
  if constexpr (std::is_same_v<Block, OpenBlock>) {
#pragma GCC unroll 1
    for (int group = 0; group < kGroups; ++group) multiply_group<kOperand>(weights, group, inputs, unscaled);
  } else {  // Where a packed field lies must be known when compiling.
    NIBBLE_UNROLLED(group, kGroups) { multiply_group<kOperand>(weights, group, inputs, unscaled); }
  }
  NIBBLE_UNROLLED(token, kTokens) {
    NIBBLE_UNROLLED(half, kPanelVectors) {
      float* sum = sums + token * kPanelRows + half * kLanes;
      store(hn::MulAdd(unscaled[token][half], all(inputs[token].scale), load(sum)), sum);
    }
  }
}

// A block is one group here, so floats take a seventeenth of the multipliers' time, against a quarter without folding.
template <int kTokens>
HWY_INLINE void multiply_folded(const OpenTile& tile, const InputBlock* inputs, int64_t block_stride,
                                float* __restrict sums) {
  Reals unscaled[kTokens][kPanelVectors];
  NIBBLE_UNROLLED(token, kTokens) { unscaled[token][0] = unscaled[token][1] = all(0); }
  for (int block = 0; block < tile.count; ++block, inputs += block_stride) {
    GroupDot<kFolded> dots[kTokens][kPanelVectors];
    dot_group(tile.blocks[block], 0, inputs, dots);
    NIBBLE_UNROLLED(token, kTokens) {
      NIBBLE_UNROLLED(half, kPanelVectors) {
        Reals& sum = unscaled[token][half];
        sum = hn::MulAdd(dots[token][half].result(), all(inputs[token].scale), sum);
      }
    }
  }
  NIBBLE_UNROLLED(token, kTokens) {
    NIBBLE_UNROLLED(half, kPanelVectors) {
      float* sum = sums + token * kPanelRows + half * kLanes;
      store(hn::MulAdd(unscaled[token][half], tile.steps[half], load(sum)), sum);
    }
  }
}

float* sums_of(const Product& product, int panel, int token) {
  return product.sums + (panel * product.tokens + token) * kPanelRows;
}

// Decodes in registers, in the order of memory, once for every kTokens tokens. The last of those may lie past the
// product's, and their sums are dropped.
template <Packing kPacking, int kTokens>
void stream(const Product& product) {
  const Packed& weights = *product.weights;
  const Bytes table = level_bytes<kPacking>(weights.table);
  const int blocks = ceil_div(weights.cols, kBlockCols);
  for (int panel = 0; panel < product.panels; ++panel) {
    const uint8_t* bytes = weights.panel(product.first_panel + panel);
    float* sums = sums_of(product, panel, 0);
    std::fill_n(sums, round_up(product.tokens, kTokens) * kPanelRows, 0);
    for (int block = 0; block < blocks; ++block) {
      const PackedBlock<kPacking> packed(bytes, block, table);
      packed.prefetch_ahead();
      const InputBlock* inputs = product.blocks + block * product.block_stride;
      for (int token = 0; token < product.tokens; token += kTokens) {
        std::atomic_signal_fence(std::memory_order_seq_cst);  // Or the decoding is hoisted, and spills.
        multiply_block<operand_of(kPacking), kTokens>(packed, inputs + token, sums + token * kPanelRows);
      }
    }
  }
}

// Calls visit(panel, first_block, blocks) for at most a tile at a time. For a few tokens, memory must be read in order
// and without pauses. For many, the panels take turns on a tile's columns, whose inputs so stay in the cache.
template <typename Visit>
HWY_INLINE void for_each_tile(const Product& product, const Visit& visit) {
  constexpr int kFewTokens = 32;
  const int blocks = ceil_div(product.weights->cols, kBlockCols);
  std::fill(product.sums, sums_of(product, product.panels, 0), 0);
  if (product.tokens <= kFewTokens) {
    const int step = product.method == Method::kFold8 ? kTileBlocks : 1;
    for (int panel = 0; panel < product.panels; ++panel) {
      for (int block = 0; block < blocks; block += step) visit(panel, block, std::min(step, blocks - block));
    }
  } else {
    for (int first = 0; first < blocks; first += kTileBlocks) {
      for (int panel = 0; panel < product.panels; ++panel) visit(panel, first, std::min(kTileBlocks, blocks - first));
    }
  }
}

// Takes as many tokens at a time as the registers hold sums for, and then the rest.
template <Operand kOperand, int kTokens = kManyRegisters ? 6 : 4>
HWY_NOINLINE void multiply_open(const OpenTile& tile, const InputBlock* inputs, int64_t block_stride, int tokens,
                                float* sums) {
  for (; tokens >= kTokens; tokens -= kTokens, inputs += kTokens, sums += kTokens * kPanelRows) {
    if constexpr (kOperand.group == kFolded.group) {
      multiply_folded<kTokens>(tile, inputs, block_stride, sums);
    } else {
      for (int block = 0; block < tile.count; ++block) {
        multiply_block<kOperand, kTokens>(tile.blocks[block], inputs + block * block_stride, sums);
      }
    }
  }
  if constexpr (kTokens > 1) {
    if (tokens > 0) multiply_open<kOperand, kTokens - 1>(tile, inputs, block_stride, tokens, sums);
  }
}

// Decodes each tile once into the first-level cache, and passes all tokens over it.
template <Packing kPacking>
void multiply_tiles(const Product& product) {
  const Packed& weights = *product.weights;
  const Bytes table = level_bytes<kPacking>(weights.table);
  const bool folds = product.method == Method::kFold8;
  auto* const multiply = folds ? multiply_open<kFolded> : multiply_open<operand_of(kPacking)>;
  OpenTile tile;
  for_each_tile(product, [&](int panel, int first, int blocks) HWY_ATTR {
    tile.count = blocks;
    for (int block = 0; block < blocks; ++block) {
      open<kPacking>(weights.panel(product.first_panel + panel), first + block, table, tile.blocks[block]);
    }
    if (folds) fold<kPacking.group>(weights.table.largest, tile);
    multiply(tile, product.blocks + first * product.block_stride, product.block_stride, product.tokens,
             sums_of(product, panel, 0));
  });
}

template <int kTokens>
HWY_INLINE void multiply_float_block(const FloatBlock& block, int depth, const float* inputs, int cols, float* sums) {
  Reals dots[kTokens][kPanelVectors];
  multiply_floats(inputs, cols, block.weights[0], kPanelRows, depth, dots);
  NIBBLE_UNROLLED(token, kTokens) {
    NIBBLE_UNROLLED(half, kPanelVectors) {
      float* sum = sums + token * kPanelRows + half * kLanes;
      store(load(sum) + dots[token][half], sum);
    }
  }
}

void multiply_widened(const Product& product) {
  constexpr int kTokens = kManyRegisters ? 8 : 6;
  const Packed& weights = *product.weights;
  const int cols = weights.cols;
  auto* const widen = widener(weights.format);
  FloatBlock widened;
  for_each_tile(product, [&](int panel, int first, int blocks) HWY_ATTR {
    for (int block = first; block < first + blocks; ++block) {
      widen(weights, product.first_panel + panel, block, widened);
      const int depth = std::min(kBlockCols, cols - block * kBlockCols);
      const float* inputs = product.floats + block * kBlockCols;
      int token = 0;
      for (; token + kTokens <= product.tokens; token += kTokens) {
        multiply_float_block<kTokens>(widened, depth, inputs + int64_t{token} * cols, cols,
                                      sums_of(product, panel, token));
      }
      for (; token < product.tokens; ++token) {
        multiply_float_block<1>(widened, depth, inputs + int64_t{token} * cols, cols, sums_of(product, panel, token));
      }
    }
  });
}

template <Packing kPacking>
void multiply_integers(const Product& product) {
  if constexpr (kPacking.levels != Levels::kFloat) {
    if (product.method == Method::kStream8) return stream<kPacking, 1>(product);
    if constexpr (kVnni) {  // It has the registers, and decodes cheaply enough to do it twice.
      if (product.method == Method::kTile8 && product.tokens <= 2 * kStreamTokens) {
        return stream<kPacking, kStreamTokens>(product);
      }
    }
    multiply_tiles<kPacking>(product);
  }
}

void multiply(const Product& product) {
  if (product.method == Method::kFloat) return multiply_widened(product);
  visit_format(product.weights->format, []<typename F> { return &multiply_integers<packing_of<F>()>; })(product);
}

// The results of one product, with its fields copied, so that a store to the output does not force a reload.
class Results {
 public:
  explicit Results(const Product& product)
      : product_(product),
        rows_(product.weights->rows),
        multiplier_(product.method == Method::kFloat ? 1 : product.weights->multiplier) {}

  HWY_INLINE Reals at(int token, int row) const {
    const unsigned within = row - product_.first_panel * kPanelRows;
    const Reals y = load(sums_of(product_, within / kPanelRows, token) + within % kPanelRows) * all(multiplier_);
    return product_.bias ? y + load(product_.bias, row, rows_) : y;
  }

 private:
  Product product_;
  int rows_;
  float multiplier_;
};

void finish(const Product* products, Linear::Epilogue epilogue, float* out, int64_t out_stride) {
  constexpr int kAheadTokens = 8;  // Rows of the output lie too far apart for the hardware to guess the next.
  const int tokens = products->tokens;
  const int begin = products->first_panel * kPanelRows;
  const int end = std::min(begin + products->panels * kPanelRows, products->weights->rows);
  const Results first(products[0]);
  const Results second(products[epilogue == Linear::Epilogue::kSwiGlu ? 1 : 0]);
  for (int token = 0; token < tokens; ++token, out += out_stride) {
    for (int row = begin; row < end; row += kLanes) {
      if (token + kAheadTokens < tokens) hwy::Prefetch(out + kAheadTokens * out_stride + row);
      Reals y = first.at(token, row);
      if (epilogue == Linear::Epilogue::kAdd) y = y + load(out, row, end);
      if (epilogue == Linear::Epilogue::kSwiGlu) y = y * sigmoid(y) * second.at(token, row);
      store(y, out, row, end);
    }
  }
}
