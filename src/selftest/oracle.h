#pragma once

#include <memory>
#include <span>
#include <vector>

#include "selftest/driver.h"

namespace nibble::selftest {

// One row of a tensor as it should be. A bound of 0 asks for the exact value.
struct Expected {
  std::vector<double> values;
  std::vector<double> bounds;
};

// Follows a case step by step and says what its tensors should hold.
class Oracle {
 public:
  virtual ~Oracle() = default;

  // `calls` are those of the step, and give the routes from whose rounding the bounds are derived.
  virtual void advance(const Step& step, const Pass& pass, std::span<const Call> calls) = 0;
  // Null where the oracle has no opinion. Valid until the next call.
  virtual const Expected* expected(const Pass& pass, const Snapshot& snapshot, int row) = 0;
  // What the step's Propose should have chosen.
  virtual std::vector<int32_t> proposed() const { return {}; }
};

std::unique_ptr<Oracle> make_float64_oracle(const Case& test);
std::unique_ptr<Oracle> make_reference_oracle(const Case& test);
std::unique_ptr<Oracle> make_invariance_oracle(const Case& test);

// The tokens that the rule in ops/sampling.h can choose for a row: one, unless float32 rounding decides a near tie.
std::vector<int32_t> acceptable_tokens(std::span<const float> logits, const Row& row);

// Whether the row's likeliest tokens are the right ones, and every logprob is within rounding of that in float64.
bool right_likelihoods(std::span<const float> logits, const Row& row, int32_t chosen, const Likelihoods& got);

// The largest error of one rounding: for a float relative to the value, and for the others relative to the largest
// magnitude that shares the value's scale.
constexpr double unit_error(Rounding rounding) {
  switch (rounding) {
    case Rounding::kFloat32: return 0x1p-24;
    case Rounding::kFloat16: return 0x1p-11;
    case Rounding::kBfloat16: return 0x1p-8;
    case Rounding::kInt8:
    case Rounding::kInt8Rows: return 1.0 / 254;
    case Rounding::kFloat4: return 1.0 / 6;
  }
  return 0;
}

constexpr bool shares_scale(Rounding rounding) {
  return rounding == Rounding::kInt8 || rounding == Rounding::kInt8Rows || rounding == Rounding::kFloat4;
}

// Formats whose weights are a difference of two terms, so that errors follow the terms and not the weight.
constexpr bool has_offset(Format format) {
  using enum Format;
  return format == kQ4_1 || format == kQ5_1 || format == kQ2K || format == kQ4K || format == kQ5K;
}

}  // namespace nibble::selftest
