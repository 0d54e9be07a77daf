#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <map>
#include <vector>

#include "backends/cuda/prompt/linear.h"
#include "backends/cuda/resources.h"

namespace nibble::cuda {

// Runs a program's operators up to and including Select on prompt rows. The rest run as decode rows.
class PromptPass {
 public:
  // Takes its workspace from the arena. The resources outlive it.
  PromptPass(const Resources& resources, Arena& arena);

  // Enqueues the operators, after the executor has applied any pending journals. `tokens` is readable by the device.
  // Calls `finished` after enqueueing each operator, with the route that it took.
  void run(const Batch& batch, const BatchView& view, const int32_t* tokens, cudaStream_t stream,
           const std::function<void(int op, const Route& route)>& finished) const;

 private:
  struct Call;

  TensorView floats(Tensor tensor) const;
  void run(const Embed& op, const Call& call) const;
  void run(const Linear& op, const Call& call) const;
  void run(const Attention& op, const Call& call) const;
  void run(const DeltaNet& op, const Call& call) const;
  void run(const Tap& op, const Call& call) const;
  void run(const Select& op, const Call& call) const;
  void run_mixer(const auto& mixer, Tensor in, Tensor out, const Call& call) const;

  const Resources& resources_;
  std::vector<const Route*> routes_;  // Of each operator that it runs.
  std::vector<Rows> tensors_;
  std::map<int, Rows> narrowed_;  // Stand-ins for the float32 tensors that mixers read or write.
  std::map<int, PromptLinear> linears_;
  uint8_t* scratch_ = nullptr;
};

}  // namespace nibble::cuda
