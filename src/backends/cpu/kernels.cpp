// Every target costs compile time, so x86 gets three: AVX-512 with VNNI, AVX2 and the baseline. Arm gets NEON with and
// without dot products. The kernels need a vector length that is known when compiling, which rules out SVE.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3 | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_NEON | HWY_ALL_SVE | HWY_RVV)

#include "backends/cpu/kernels.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <span>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
// The rest is compiled once for each target.
#include <hwy/cache_control.h>
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace nibble::cpu::HWY_NAMESPACE {
namespace {

// Each part builds on those before it.
// clang-format off
#include "backends/cpu/kernels/vectors.inc"
#include "backends/cpu/kernels/weights.inc"
#include "backends/cpu/kernels/linear.inc"
#include "backends/cpu/kernels/attention.inc"
#include "backends/cpu/kernels/deltanet.inc"
#include "backends/cpu/kernels/ceilings.inc"
// clang-format on

}  // namespace

const Kernels* kernels() {
  static const Kernels kKernels = {hwy::TargetName(HWY_TARGET),
                                   kLanes,
                                   dot,
                                   normalise,
                                   gate,
                                   quantise,
                                   multiply,
                                   finish,
                                   read_row,
                                   store_kv,
                                   attend,
                                   convolve,
                                   recur,
                                   read_memory,
                                   multiply_registers};
  return &kKernels;
}

}  // namespace nibble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nibble::cpu {

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
  std::map<int64_t, const Kernels* (*)()> targets;  // A better target has a lower bit.
#define NIBBLE_ADD_TARGET(TARGET, NAMESPACE) targets.emplace(TARGET, NAMESPACE::kernels);
  HWY_VISIT_TARGETS(NIBBLE_ADD_TARGET)
  for (const auto& [target, get] : targets) {
    if (target & HWY_SUPPORTED_TARGETS) supported.push_back(get());
  }
  return supported;
}

}  // namespace nibble::cpu
#endif
