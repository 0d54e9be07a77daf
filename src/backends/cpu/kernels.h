// The vector kernels. Each works on one thread's share of an operator, and is compiled once for every target.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "backends/cpu/packed.h"
#include "backends/host/pass.h"

namespace nibble::cpu {

// 64 activations of one token, as int8 with a scale of their own.
struct alignas(32) InputBlock {
  int8_t values[kBlockCols];
  float scale;
  // −kLevelBias times the sum of a group's values, which cancels the levels' bias: for the whole block, then for its
  // two halves, then for its four quarters.
  int32_t corrections[7];

  int32_t correction(int group_cols, int group) const { return corrections[kBlockCols / group_cols - 1 + group]; }
};

// How a segment of a linear operator is multiplied. kStream8 and kTile8 give the same bits.
enum class Method { kFloat, kStream8, kTile8, kFold8 };

// A few tokens are multiplied so many at a time, so a product's inputs and sums need room for this many more.
constexpr int kStreamTokens = 4;

// Some panels of a matrix times some tokens.
struct Product {
  const Packed* weights;
  Method method;
  int first_panel;
  int panels;
  int tokens;
  const float* floats;       // [token][column], for Method::kFloat.
  const InputBlock* blocks;  // [block][token], for the others.
  int64_t block_stride;
  const float* bias;  // Null, or one for each row of the matrix.
  float* sums;        // [panel][token][row]; the result, before the matrix's multiplier and the bias.
};

// The cache and the recurrent state are cut into strips of this many columns.
constexpr int kStripCols = 64;
static_assert(kStripCols == kPageTokens);

// One KV head's share of a page, in float16: keys as [dimension][position], then values as [strip][position][column].
constexpr int kv_head_values(int head_size) { return (head_size + round_up(head_size, kStripCols)) * kPageTokens; }

// Queries that read one KV head of one sequence.
struct Queries {
  static constexpr int kMax = 64;

  int count;
  int head_size;
  const float* values;  // [query][head_size], already scaled.
  const int* earliest;  // The positions that each query sees; both ascending.
  const int* latest;
  const int32_t* pages;
  host::Pieces cache;  // Of this head.
  float* out;          // [query][head_size, rounded up to whole strips].
};

// One value head of DeltaNet over one span.
struct Recurrence {
  enum Gate : uint8_t { kDecay, kBeta, kOverlap, kGates };  // The overlap is k · q.

  int key_size;
  int value_size;
  int rows;
  int64_t stride;  // From row to row of these four.
  const float* q;
  const float* k;
  const float* v;
  const float* gates;
  float* state;    // [strip][key][column].
  float* journal;  // Updates of update_floats each.
  int pending;
  float* trial;  // For decode rows, room for a strip of the state; null for prompt rows.
  float* out;
  int64_t out_stride;
};

// An update S ← decay · S + u kᵀ is journalled as u, padded to whole strips, then k, then decay.
constexpr int update_floats(int key_size, int value_size) { return round_up(value_size, kStripCols) + key_size + 1; }

struct Kernels {
  std::string_view target;
  int lanes;  // Floats in a vector.

  float (*dot)(const float* a, const float* b, int size);
  // out = norm(x), perhaps in place.
  void (*normalise)(const float* x, const Norm& norm, float* out);
  // out = x ⊙ sigmoid(gate), or x ⊙ silu(gate).
  void (*gate)(const float* x, const float* gate, int size, bool silu, float* out);

  void (*quantise)(const float* x, int cols, InputBlock* blocks, int64_t block_stride);
  void (*multiply)(const Product& product);
  // Applies the epilogue to one product, or to two for SwiGLU. `out` is at the first token and the matrix's row 0.
  void (*finish)(const Product* products, Linear::Epilogue epilogue, float* out, int64_t out_stride);
  void (*read_row)(const Packed& weights, int row, float* out);

  // Rounds to float16, saturating, and writes the key and the value at a position of one head's share of a page.
  void (*store_kv)(const float* key, const float* value, int head_size, int position, uint16_t* page);
  void (*attend)(const Queries& queries);

  // out = silu(Σ taps[tap] ⊙ inputs[tap]), where a null input is zero and `taps` is [tap][channel].
  // Only the channels from `begin` to `end` are computed.
  void (*convolve)(const float* const* inputs, const float* taps, int channels, int begin, int end, float* out);
  void (*recur)(const Recurrence& head);

  // For the ceilings: the first reads memory, and the second returns the integer operations that it did.
  uint32_t (*read_memory)(const uint8_t* bytes, int64_t count);
  double (*multiply_registers)(int rounds);
};

// Those that this machine can run, best first.
std::vector<const Kernels*> supported_kernels();

}  // namespace nibble::cpu
