// One launch of the matrix product for prompt rows.
//
// A warpgroup multiplies a strip of kStripRows weight rows by a tile of a few chunks of tokens. A block has two such
// warpgroups, and a cluster has two blocks that share their loads of tokens, so a cluster takes a panel of four strips
// at a time.
#pragma once

#include "backends/cuda/prompt/operand.h"
#include "backends/cuda/runtime.h"
#include "backends/cuda/weights/int8.h"

namespace nibble::cuda {

constexpr int kStripRows = 64;
constexpr int kStripTiles = kStripRows / kTileRows;
constexpr int kBlockStrips = 2;
constexpr int kClusterBlocks = 2;
constexpr int kPanelStrips = kBlockStrips * kClusterBlocks;

// Registers limit the tiles of int8, and shared memory those of bfloat16.
NIBBLE_HOST_DEVICE constexpr int max_tile_chunks(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kInt8 ? 4 : 3;
}

// A block's shared memory is its stages, then its tables of levels, then its barriers, then SwiGLU's gates.
constexpr int kMaxStages = 8;
constexpr int kTableBytes = 32 << 10;
constexpr int kBarrierBytes = 256;
constexpr int kGateBytes = kStripRows * kChunkTokens * sizeof(float);

// An item is a panel times a tile. Clusters take items in turn. So that the last round has work for all of them, its
// items may be cut into parts of whole groups of columns; a second kernel then adds them up.
struct Schedule {
  int token_tiles;
  int tile_chunks;  // The most that a tile has.
  int whole_items;
  int parts;  // Of each further item.
  int jobs;   // Whole items and parts.
  int clusters;

  // A stage holds one step of an item: its chunks, their multipliers, and the weights of each strip.
  int stages;
  int stage_bytes;
  int multipliers_offset;
  int weights_offset;
  int strip_bytes;
  int shared_bytes;

  int64_t partial_bytes() const {
    return int64_t{jobs - whole_items} * kPanelStrips * kStripRows * tile_chunks * kChunkTokens * sizeof(int32_t);
  }
};

struct Product {
  static constexpr int kMaxSegments = Expansion::kMaxMatrices;
  static constexpr int kMaxTables = 2;

  struct Segment {
    Int8Matrix matrix;  // In bfloat16, just its PackedMatrix.
    const float* bias;  // Of its first row, or null.
    int first_col;      // In the output.
    int first_strip;    // Not for SwiGLU, where the strips of gate and up alternate.
    int table;
  };

  Segment segments[kMaxSegments];
  int segment_count;
  int strips;
  int table_segments[kMaxTables];  // Whose levels each table holds.
  int tables;
  bool expanded;  // The tiles are those that `expand` writes.
  Linear::Epilogue epilogue;

  Operand operand;
  Rows out;
  int rows;  // Stores past these are dropped.
  Schedule schedule;
  int32_t* partials;  // The sums of each part.
};

// A pure function of the product's segments and the operand's shape.
Schedule plan_schedule(const Product& product, const Card& card);

void run_bf16_product(const Product& product, cudaStream_t stream);
void run_int8_product(const Product& product, cudaStream_t stream);

}  // namespace nibble::cuda
