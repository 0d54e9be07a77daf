#pragma once

#include <vector>

#include "backends/cuda/runtime.h"

namespace nibble::cuda {

enum class LinearMethod {
  kBf16,
  kInt8,
  kInt8Expanded,  // Writes the integers to memory first, and gives the same bits.
  kW4A4,          // For the NVFP4 segments that have an input scale; any others run in bfloat16.
  kBlockScaled,   // The same on sm_120's own instruction.
  // Variants of kInt8, taken only when forced: the arms that it is measured against.
  kInt8Full,  // With the denominator 127 for every grid.
  kInt8Unfused,
};

std::vector<Route> prompt_routes(const Card& card);
const Route& route_of(LinearMethod method);

// Beyond this, decoding each weight once pays for writing it out; from `bench ops --all-routes` on an H100.
constexpr int kMostFusedRows = 896;
bool is_wide(int rows);

// Pure functions. The width only decides whether int8 is expanded, so a row's bits do not depend on it.
LinearMethod linear_method(const Linear& op, int rows, const BackendOptions& options, const Card& card);
const Route& prompt_route(const Op& op, int rows, const BackendOptions& options,
                          const Card& card);  // For any operator but Sample.

// NVFP4's calibrated divisor of activations, or 0 if the weight has none.
float float4_divisor(const Weight& weight);

}  // namespace nibble::cuda
