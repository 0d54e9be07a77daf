#include "backends/cuda/prompt/routes.h"

#include <algorithm>
#include <array>

#include "core/faults.h"
#include "formats/gqh.h"

namespace nibble::cuda {
namespace {

using enum Rounding;

// Those of Linear come first, in the order of LinearMethod.
constexpr std::array kRoutes = {
    Route{"linear", "linear.bf16", kBfloat16, kBfloat16},
    Route{"linear", "linear.int8", kInt8Rows, kInt8},
    Route{"linear", "linear.int8_expanded", kInt8Rows, kInt8},
    Route{"linear", "linear.w4a4", kBfloat16, kFloat4},
    Route{"linear", "linear.block_scaled", kBfloat16, kFloat4, true},
    Route{"linear", "linear.int8_127", kInt8Rows, kInt8},
    Route{"linear", "linear.int8_unfused", kInt8Rows, kInt8},
    Route{"embed", "embed.prompt", kBfloat16, kFloat32},
    Route{"attention", "attention.flash", kFloat16, kBfloat16},
    Route{"attention", "attention.flash_kv8", kInt8, kBfloat16},
    Route{"deltanet", "deltanet.chunked", kBfloat16, kBfloat16},
    Route{"tap", "tap.prompt", kFloat32, kFloat32},
    Route{"select", "select.prompt", kFloat32, kFloat32},
    Route{"normalize", "normalize.prompt", kFloat32, kFloat32},
    Route{"shift", "shift.prompt", kFloat32, kFloat32},
};

bool has_block_scaled(const Card& card) { return card.capability == 120; }

// The range guard. Only GQH4 has grids whose largest level is more than 127 times their smallest.
bool fits_int8(const SharedWeight& weight) {
  if (weight->format != Format::kGqh4 || injected("range_guard_defeated")) return true;
  return kGqh4Magnitudes[weight->load().header.grid][0] * 127 >= 1;
}

bool can_serve(LinearMethod method, const Linear& op, const BackendOptions& options, const Card& card) {
  const auto any = [&](auto holds) { return std::ranges::any_of(op.segments, holds); };
  switch (method) {
    case LinearMethod::kBf16: return true;
    case LinearMethod::kBlockScaled:
      if (!has_block_scaled(card) || std::ranges::count(options.armed_routes, route_of(method).name) == 0) return false;
      [[fallthrough]];
    case LinearMethod::kW4A4: return any([](const SharedWeight& weight) { return float4_divisor(*weight) != 0; });
    case LinearMethod::kInt8Full:
      if (!any([](const SharedWeight& weight) { return has_grid(weight->format); })) return false;
      break;
    case LinearMethod::kInt8Unfused:
      if (op.epilogue != Linear::Epilogue::kSwiGlu) return false;
      break;
    default: break;
  }
  return std::ranges::all_of(op.segments, fits_int8);
}

}  // namespace

std::vector<Route> prompt_routes(const Card& card) {
  std::vector<Route> routes(kRoutes.begin(), kRoutes.end());
  if (!has_block_scaled(card)) routes.erase(routes.begin() + static_cast<int>(LinearMethod::kBlockScaled));
  return routes;
}

const Route& route_of(LinearMethod method) { return kRoutes[static_cast<int>(method)]; }

bool is_wide(int rows) { return rows + injected("threshold_off_by_one") > kMostFusedRows; }

float float4_divisor(const Weight& weight) {
  if (weight.format != Format::kNvfp4) return 0;
  const Header header = weight.load().header;
  return header.divides || header.input_scale == 0 ? header.input_scale : 1 / header.input_scale;
}

LinearMethod linear_method(const Linear& op, int rows, const BackendOptions& options, const Card& card) {
  const auto serves = [&](LinearMethod method) { return can_serve(method, op, options, card); };
  const auto* forced = std::ranges::find(kRoutes, options.forced_route, &Route::name);
  if (forced != kRoutes.end() && forced->op == "linear") {
    if (const auto method = static_cast<LinearMethod>(forced - kRoutes.begin()); serves(method)) return method;
  }
  for (const LinearMethod method : {LinearMethod::kBlockScaled, LinearMethod::kW4A4}) {
    if (options.activations == Activations::k4 && serves(method)) return method;
  }
  if (options.activations == Activations::k16 || !serves(LinearMethod::kInt8)) return LinearMethod::kBf16;
  return is_wide(rows) ? LinearMethod::kInt8Expanded : LinearMethod::kInt8;
}

const Route& prompt_route(const Op& op, int rows, const BackendOptions& options, const Card& card) {
  if (const auto* linear = std::get_if<Linear>(&op)) return route_of(linear_method(*linear, rows, options, card));
  const auto* first = std::ranges::find(kRoutes, op_name(op), &Route::op);
  return first[std::holds_alternative<Attention>(op) && options.kv_bits == 8 ? 1 : 0];
}

}  // namespace nibble::cuda
