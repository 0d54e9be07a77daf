#include "selftest/expected_routes.h"

#include <algorithm>
#include <iterator>

namespace nibble::selftest {
namespace {

using enum RowKind;

// The levels of GQH4's grids from 8 on span more than 127 : 1.
bool has_wide_grid(const SharedWeight& weight) {
  return weight->format == Format::kGqh4 && weight->load().header.grid >= 8;
}

// Floats have no levels.
bool takes_floats(const SharedWeight& weight) {
  return info(weight->format).block_weights == 1 || has_wide_grid(weight);
}
bool needs_floats(const Op& op) { return std::ranges::all_of(std::get<Linear>(op).segments, takes_floats); }
bool fits_int8(const Op& op) { return !needs_floats(op); }

// The cpu back end folds every format but those of evenly spaced levels, whose names begin with a q.
bool folds(const Op& op) {
  return std::ranges::any_of(std::get<Linear>(op).segments, [](const SharedWeight& weight) {
    return !takes_floats(weight) && !info(weight->format).name.starts_with('q');
  });
}
bool keeps_scales(const Op& op) { return fits_int8(op) && !folds(op); }

// On a GPU one wide grid decides for all segments.
bool keeps_16_bits(const Op& op) { return std::ranges::any_of(std::get<Linear>(op).segments, has_wide_grid); }
bool takes_8_bits(const Op& op) { return !keeps_16_bits(op); }

constexpr ExpectedRoute kTable[] = {
    {"cpu", "linear.float", kDecode, 1, kAnyWidth, needs_floats},
    {"cpu", "linear.stream8", kDecode, 1, 1, fits_int8},
    {"cpu", "linear.tile8", kDecode, 2, kAnyWidth, fits_int8},
    {"cpu", "linear.float", kPrompt, 1, kAnyWidth, needs_floats},
    {"cpu", "linear.stream8", kPrompt, 1, 1, keeps_scales},
    {"cpu", "linear.tile8", kPrompt, 2, kAnyWidth, keeps_scales},
    {"cpu", "linear.fold8", kPrompt, 1, kAnyWidth, folds},
    {"cuda", "linear.stream8", kDecode, 1, 8},
    {"cuda", "linear.stream16", kDecode, 9, 16},
    {"cuda", "linear.stream32", kDecode, 17, 32},
    {"cuda", "linear.stream64", kDecode, 33, kAnyWidth},
    {"cuda", "linear.bf16", kPrompt, 1, kAnyWidth, keeps_16_bits},
    {"cuda", "linear.int8", kPrompt, 1, 896, takes_8_bits},
    {"cuda", "linear.int8_expanded", kPrompt, 897, kAnyWidth, takes_8_bits},
    {"cuda", "linear.bf16", kPrompt, 1, kAnyWidth, nullptr, "a16"},
};

}  // namespace

std::vector<ExpectedRoute> expected_routes(std::string_view backend) {
  std::vector<ExpectedRoute> routes;
  std::ranges::copy_if(kTable, std::back_inserter(routes), [&](const auto& route) { return route.backend == backend; });
  return routes;
}

std::vector<ExpectedRoute> expected_routes(std::string_view backend, const Case& test, const Call& call) {
  const Op& op = test.program.ops[call.op];
  std::vector<ExpectedRoute> routes = expected_routes(backend);
  std::erase_if(routes, [&](const ExpectedRoute& route) {
    return route.variant != test.variant || route.op() != op_name(op) || route.kind != call.kind ||
           call.rows < route.first_rows || call.rows > route.last_rows || (route.serves && !route.serves(op));
  });
  return routes;
}

}  // namespace nibble::selftest
