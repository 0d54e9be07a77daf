#pragma once

#include <memory>

#include "backends/cuda/resources.h"
#include "backends/cuda/runtime.h"

namespace nibble::cuda {

// Makes no CUDA call.
MemoryPlan plan_executor(const Program& program, const Limits& limits, const BackendOptions& options, const Card& card);

std::unique_ptr<Executor> make_executor(const Program& program, const Limits& limits, const BackendOptions& options,
                                        const Card& card, const Progress& progress);

// Where a visible tensor of such an executor lies on the card. Waits for the passes submitted so far.
TensorView settled_view(Executor& executor, Tensor tensor);

}  // namespace nibble::cuda
