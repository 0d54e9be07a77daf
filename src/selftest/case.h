// A case is data: a small program, the batches to run through it, and what judges the results. So the routes that a
// case reaches are known without a device, and one driver poisons, guards and reports for all of them.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/backend.h"
#include "ops/describe.h"

namespace nibble::selftest {

// Consecutive rows of the sequence in one slot. Position p of a sequence reads sample (text + p) mod Case::samples.
struct Part {
  int slot = 0;
  int rows = 0;
  std::optional<int> text;     // Starts a new sequence, in the slot and the pages that earlier ones left dirty.
  std::optional<int> copy_of;  // Starts from a snapshot of the sequence in that slot.
  int rejected = 0;            // The last so many decode rows read other samples and are not committed.
  int outputs = 0;             // Of prompt rows.
  bool sampled = false;        // The first token is kSampledToken.
  Sampling sampling;
  std::optional<int> likeliest;
  bool masked = false;   // By mask_allows.
  bool drafted = false;  // The other tokens are kDraftedToken.
};

struct Step {
  RowKind kind = RowKind::kDecode;
  std::vector<Part> parts;
  bool drafts = false;  // Runs the draft pass, and commits nothing.

  int rows() const;
  int outputs() const;
};

// A visible tensor that the host fills before each step.
struct Input {
  Tensor tensor;
  std::function<void(int sample, std::span<float> row)> fill;
};

enum class Judge {
  kFloat64,     // The contracts of the operators without state, evaluated in float64.
  kOneHot,      // The same, and no weight may come out as zero.
  kReference,   // The reference back end.
  kInvariance,  // Rows that the contracts call equal must have equal bits.
};

struct Case {
  std::string name;
  Judge judge = Judge::kFloat64;
  bool quick = false;  // One of a few that stand for the rest under a sanitizer.
  Program program;
  std::vector<Input> inputs;
  int samples = 1;
  int token_stride = 1;  // A sample's token is its number times this.
  std::vector<Step> steps;

  std::shared_ptr<const Backend> backend;
  std::string variant;  // Names the options of its back end; empty for the defaults.
};

// How an operator runs in one step.
struct Call {
  int op = 0;
  RowKind kind = RowKind::kDecode;
  int rows = 0;
  const Route* route = nullptr;
};

// The calls that a step makes according to Backend::route, in order.
std::vector<Call> planned_calls(const Case& test, const Step& step);
// Those of all steps.
std::vector<Call> planned_calls(const Case& test);

bool runs_in(const Program& program, int op, const Step& step);

// Whether a row's result depends on the earlier rows of its sequence.
bool has_mixer(const Program& program);

}  // namespace nibble::selftest
