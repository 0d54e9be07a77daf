// The matrix product for prompt rows on cards without wgmma. It takes the same Product as Hopper's, but no Schedule.
//
// A block multiplies one panel by two chunks of tokens, or by one. Tokens pass through two stages in shared memory,
// and weights go from global memory straight to the warp that decodes them.
#pragma once

#include "backends/cuda/prompt/product.h"

namespace nibble::cuda::portable {

constexpr int kPairChunks = 2;
constexpr int kStages = 2;
// A stage has room for so much of each chunk, which leaves room for two tables.
constexpr int kStageChunkBytes = 8 << 10;
constexpr int kStageBytes = kPairChunks * kStageChunkBytes;

struct Item {
  int panel;
  int first_chunk;
  int chunks;
};

// Blocks take pairs of chunks, panel after panel. Then they take the pairs from `whole_pairs` on a chunk at a time,
// which fills the last round better, and then each panel's odd chunk.
struct Grid {
  int panels;
  int chunks;
  int whole_pairs;
  int shared_bytes;

  NIBBLE_HOST_DEVICE int pairs() const { return panels * (chunks / kPairChunks); }
  NIBBLE_HOST_DEVICE int blocks() const { return panels * chunks - whole_pairs; }
  NIBBLE_HOST_DEVICE Item item(int block) const {
    const int single = block - whole_pairs, odd = single - kPairChunks * (pairs() - whole_pairs);
    if (odd >= 0) return {odd, chunks - 1, 1};
    const int pair = single < 0 ? block : whole_pairs + single / kPairChunks, panel_pairs = chunks / kPairChunks;
    const int first_chunk = pair % panel_pairs * kPairChunks;
    if (single < 0) return {pair / panel_pairs, first_chunk, kPairChunks};
    return {pair / panel_pairs, first_chunk + single % kPairChunks, 1};
  }
};

// A pure function of the product's segments and the operand's shape. No cut changes a sum.
Grid plan_grid(const Product& product, const Card& card);

// A warp multiplies a tile of gate and one of up in one loop, so for SwiGLU the two must have the same kind of tile.
void run_bf16_product(const Product& product, const Card& card, cudaStream_t stream);
void run_int8_product(const Product& product, const Card& card, cudaStream_t stream);
void run_nvfp4_product(const Product& product, const Card& card, cudaStream_t stream);

}  // namespace nibble::cuda::portable
