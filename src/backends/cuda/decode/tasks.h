// The instructions of the decode kernel. One launch runs a list of tasks on all multiprocessors, and a task starts on
// its inputs once every block has finished the task before it.
//
// A product is cut along its columns as well as its rows, so that any shape spreads evenly. It leaves partial sums,
// in plies. The task after it adds those in a fixed order, does whatever comes next in the model, and writes the
// operand of the next product. The cuts never depend on the width, and so neither do a row's bits.
//
// Finishing a task takes a fence, which lasts microseconds while weights stream. So around an express product the data
// announces itself instead: its operand and its plies start out filled with kUnwritten, and readers load them until
// that is gone. Three sets of buffers take turns, and each product clears the set of the one after the next.
#pragma once

#include <cstdint>

#include "backends/cuda/resources.h"

namespace nibble::cuda::decode {

// A warp handles one row's values in pieces of this many columns, four to a lane.
constexpr int kPieceCols = kTileCols;

// A NaN that no arithmetic produces.
constexpr uint32_t kUnwritten = 0xffffffff;
// Wider batches move so much that clearing it costs more than the fences.
constexpr int kMaxExpressWidth = 16;

// Rows that a task reads: (the sum of the plies) / rms + bias. The division belongs to a norm before the product,
// whose weights went into the operand. A plain tensor is a source of one ply.
struct Source {
  const float* values;   // [ply][row][stride]
  const float* squares;  // [row][pieces]: the sums of squares of the product's input. Null without a norm.
  const float* bias;     // May be null.
  int plies;
  int stride;
  int pieces;
  float inverse_cols;  // Of the product's input.
  float epsilon;
  bool is_tensor;
  bool express;
};

// Where a task's rows go. Any pointer may be null.
struct Sink {
  TensorView tensor;  // Its `cols` are those of the task, whatever the pointer.
  int first_col;
  uint8_t* operand;          // For the next product: bfloat16 at swizzled_offset, in a tile of the kernel's width.
  const float* norm_weight;  // Multiplies the operand.
  float* squares;
};

// The stages of its segments, band after band, form one sequence, of which each block takes a Share.
struct Product {
  static constexpr int kMaxSegments = 6;
  struct Segment {
    PackedMatrix matrix;
    int first_stage;
    int first_col;
  };

  struct Buffers {
    uint8_t* operand;
    float* sums;  // [ply][row][stride]
    int steps;
    int plies;
    int stride;
    bool express;
  };

  Buffers own;
  Buffers after_next;  // Cleared if it is express.
  int segment_count;
  Segment segments[kMaxSegments];
};

struct alignas(16) Share {
  int first_stage;
  int end_stage;
  int first_ply;  // How many blocks come before this one in its first band.
};

// An epilogue, or a copy.
struct Finish {
  Linear::Epilogue epilogue;
  int up_col;  // Where SwiGLU's second half starts.
  Source source;
  Sink sink;
};

// Where a batch leaves half the blocks idle, they fold the journals of the next DeltaNet operator meanwhile.
struct Recur {
  DeltaNetView op;
  DeltaNetView next;  // Without heads if there is none of the same size.
  bool has_previous;
  Source source;
  Sink sink;
};

// Attention takes three tasks: one prepares the heads, one attends in splits, and one joins the splits. Page p of a
// sequence belongs to split p mod `splits`, which balances any depth and moves no border when the depth changes.
struct Attend {
  static constexpr int kMaxSplits = 32;

  AttentionView op;
  int splits;
  uint16_t* queries;  // [row][head][padded_size], float16.
  float* outputs;     // [row][head][split][padded_size], not yet divided by the sum.
  float2* weights;    // [row][head][split]: the largest score, and the sum of the weights relative to it.
  Source source;
  Sink sink;
};

struct alignas(16) Task {
  enum class Kind { kProduct, kFinish, kRecur, kPrepareHeads, kAttend, kJoinSplits };

  Kind kind;
  union {
    Product product;
    Finish finish;
    Recur recur;
    Attend attend;
  };
};

// The negative controls that act inside the kernel. Only a build with NIBBLE_FAULTS looks at them.
enum class Fault { kNone, kShiftedOperand, kValueHeadMapping, kWidthDependentSum };

struct Launch {
  const Task* tasks;
  const Share* shares;  // [task][block]
  int task_count;
  uint32_t* arrivals;  // [task]: counts the blocks that have finished it, over all launches.
  uint32_t complete;   // The count that means "finished" in this launch.
  uint64_t* times;     // Null, or [1 + task]: nanoseconds at the start and after each task.
  int first_row;       // Of the tensors.
  Fault fault;
  uint32_t patience_seconds = kPatienceSeconds;  // For any one task.
  BatchView batch;
};

// Enqueues the kernel for batches of up to kWidth rows, which is 8, 16, 32 or 64.
template <KernelSet kSet, int kWidth>
void launch_tasks(const Launch& launch, const Card& card, cudaStream_t stream);

// Applies the journals of a batch's spans to these operators, as a prompt needs.
void apply_journals(const DeltaNetView* ops, int op_count, int most_heads, const BatchView& batch, cudaStream_t stream);

}  // namespace nibble::cuda::decode
