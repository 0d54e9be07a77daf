#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/progress.h"
#include "ops/batch.h"
#include "ops/ops.h"

namespace nibble {

enum class Activations { kAuto, k16, k8, k4 };

struct BackendOptions {
  int threads = 0;                               // 0 takes every core.
  Activations activations = Activations::kAuto;  // The bits of a linear operator's inputs, for prompt rows.
  int kv_bits = 16;                              // 16 or 8.
  bool timed = false;                            // Fill in OpRecord::ms, at some cost in speed.
  std::string forced_route;                      // Taken wherever it can serve; for measurements.
  std::string card;                              // Another GPU whose features and limits to assume, as in "sm_86".
  std::string verdict_folder;                    // Where the self-test keeps its verdicts on unproven routes.
  std::vector<std::string> armed_routes;         // The unproven routes that may be taken.
};

// The most that an executor will be asked for. All memory is planned from this and allocated at once.
struct Limits {
  int slots = 1;
  int pages = 0;
  int context = 0;             // Positions of one sequence.
  int prompt_rows = 0;         // Of a prompt batch.
  int decode_rows = 1;         // Of a decode batch; at most kMaxDecodeRows.
  int verify_rows = 1;         // Of one span of a decode batch.
  int outputs = 1;             // Output rows of any batch; at least decode_rows.
  int spans = kMaxDecodeRows;  // Of any batch.
  // In host memory, and numbered after the others. They can only be copied, to and from the others.
  int host_slots = 0;
  int host_pages = 0;
};

struct MemoryPlan {
  int64_t weight_bytes = 0;
  int64_t cache_bytes = 0;      // All pages.
  int64_t state_bytes = 0;      // All slots.
  int64_t workspace_bytes = 0;  // Activations and scratch.

  int64_t total_bytes() const { return weight_bytes + cache_bytes + state_bytes + workspace_bytes; }
};

// The coarsest representation that a route's operands pass through. Error bounds are derived from it.
// kInt8 shares a scale among at most 256 values, and kInt8Rows along a whole row of weights.
enum class Rounding { kFloat32, kFloat16, kBfloat16, kInt8, kInt8Rows, kFloat4 };

// One way in which a back end runs an operator.
struct Route {
  std::string_view op;    // As op_name gives it.
  std::string_view name;  // Unique in its back end, as in "linear.stream8".
  Rounding weights;       // Of the weights, or of the cache or state that the operator reads.
  Rounding activations;
  bool unproven = false;  // It has never run on real hardware, so only the self-test on the user's device arms it.
};

// What one operator did in a batch.
struct OpRecord {
  int op = 0;  // Index into Program::ops.
  int rows = 0;
  const Route* route = nullptr;
  double ms = 0;
};

// A program with its weights and state on a device.
class Executor {
 public:
  // A drafter may take a pass for each token of a block, and the verification follows at once.
  static constexpr int kMaxInFlight = kMaxBlockSize + 2;

  virtual ~Executor() = default;

  // Starts a pass and keeps no reference to the batch. Passes run in order.
  virtual void submit(const Batch& batch) = 0;
  // Waits for the oldest pass not yet collected. Returns a token for each output row if it samples or proposes.
  virtual std::vector<int32_t> collect() = 0;
  // Of the pass last collected, by output row. Only those that a span asked for are defined.
  virtual std::span<const Likelihoods> likelihoods() const = 0;
  // The routes that the pass last collected took.
  virtual std::span<const OpRecord> records() const = 0;

  // The leading rows of a visible tensor, after the passes submitted so far. A tensor has room for the most rows
  // that the limits allow it: `outputs` if it comes from Select or later or a draft pass, else the most rows of a
  // batch.
  virtual void write(Tensor tensor, std::span<const float> values) = 0;
  virtual void read_into(Tensor tensor, std::span<float> values) = 0;
  std::vector<float> read(Tensor tensor, int rows);

  // Snapshots: a copy of a SequenceState with these in place of the originals continues exactly as it would.
  virtual void copy_slot(int from, int to) = 0;
  virtual void copy_page(int from, int to) = 0;
};

struct DeviceInfo {
  std::string backend;      // "reference", "cpu" or "cuda".
  std::string description;  // The card, or the vector target and threads.
  int64_t free_bytes = 0;
  int64_t cache_bytes = 0;  // Of the last level.
};

// Measured, not from a data sheet.
struct Ceilings {
  double bytes_per_second = 0;
  double flops_per_second = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual DeviceInfo device() const = 0;
  virtual Ceilings measure_ceilings() const = 0;

  // Every route that `route` can return, under any options.
  virtual std::span<const Route> routes() const = 0;
  // These two are pure functions of shapes, formats and options. They throw InvalidInput for what cannot be served.
  virtual const Route& route(const Op& op, RowKind kind, int rows) const = 0;
  virtual MemoryPlan plan(const Program& program, const Limits& limits) const = 0;

  // Throws OutOfMemory, before reading any weight, if the plan exceeds the free memory.
  std::unique_ptr<Executor> load(const Program& program, const Limits& limits, const Progress& progress = {}) const;

 private:
  virtual std::unique_ptr<Executor> create(const Program& program, const Limits& limits,
                                           const Progress& progress) const = 0;
};

// Throws InvalidInput unless the batch is well formed and within the limits. Executors call it in `submit`.
void check_batch(const Batch& batch, const Limits& limits);

}  // namespace nibble
