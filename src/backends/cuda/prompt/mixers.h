// Attention and DeltaNet for prompt rows. Tensors are row-major bfloat16, with strides that are multiples of 128
// elements; columns of `out` past the operator's are left alone. Both only enqueue work.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backends/cuda/runtime.h"
#include "backends/cuda/views.h"
#include "core/small_floats.h"

namespace nibble::cuda {

struct MixerCall {
  const Bfloat16* in;
  int in_stride;
  Bfloat16* out;
  int out_stride;
  void* scratch;  // Shared with other operators: it holds anything on entry.
  Card card;
  cudaStream_t stream;
};

// For an AttentionView or a DeltaNetView.
template <KernelSet kSet, typename View>
struct PromptMixer {
  // For any batch within the limits. A pure function.
  static int64_t scratch_bytes(const View& op, const Limits& limits);
  // Journals have been applied already: a stored state is that of each span's position, or stale at position 0.
  static void run(const View& op, const BatchView& batch, const MixerCall& call);
};

}  // namespace nibble::cuda
