// The least that a kernel can do with memory, and with the integer multipliers.

uint32_t read_memory(const uint8_t* bytes, int64_t count) {
  Bytes sum = hn::Zero(kU8);
  for (int64_t line = 0; line < count; line += kLineBytes) {
    hwy::Prefetch(bytes + line + kAheadBytes);
    NIBBLE_UNROLLED(vector, kLineBytes / kVectorBytes) {
      sum = sum + hn::LoadU(kU8, bytes + line + vector * kVectorBytes);
    }
  }
  return hn::ReduceSum(kU32, hn::BitCast(kU32, sum));
}

double multiply_registers(int rounds) {
  constexpr int kTokens = 96;
  const OpenTile tile = {.count = kTileBlocks};
  const InputBlock inputs[kTokens] = {};
  float sums[kTokens * kPanelRows] = {};
  for (int round = 0; round < rounds; ++round) {
    multiply_open<kPairwise ? operand_of(packing_of<Q4_0>()) : kFolded>(tile, inputs, 0, kTokens, sums);
  }
  hwy::PreventElision(sums[0]);
  return 2.0 * rounds * kTokens * kPanelRows * kTileCols;
}
