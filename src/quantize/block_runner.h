#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ops/gram.h"
#include "quantize/calibration.h"

namespace nibble {

// The residual stream before the first layer: a row for each token.
std::vector<float> embed(const Weight& embedding, std::span<const int32_t> tokens);

// The source, with a block's matrices in the form that calibration runs. A CPU multiplies Q8_0 much faster than floats,
// and statistics do not feel its error.
Checkpoint runnable_block(const Calibration& calibration, int block);

// One block of a model, alone on a back end. The stream passes through it in batches of whole windows.
class BlockRunner {
 public:
  // What some matrices multiply, after any norm. The last layer lists that of the head too.
  struct Input {
    std::vector<std::string> matrices;
    Tensor tensor;
  };

  BlockRunner(const Backend& backend, const ModelConfig& config, const Checkpoint& weights, int block, int window);

  int batch_rows() const { return limits_.prompt_rows; }
  const std::vector<Input>& inputs() const { return inputs_; }

  // Takes a batch of the stream through the block, in place. Only an MTP block needs the tokens.
  void run(std::span<float> stream, std::span<const int32_t> tokens = {});
  // Any number of windows.
  void run_all(std::span<float> stream);
  // Adds the batch that ran last.
  void observe(const Input& input, Gram& gram) { gram.add(*executor_, input.tensor, rows_); }

 private:
  Program record(const Checkpoint& weights, const ModelConfig& config, int block);

  Weight embedding_;
  Limits limits_;
  Tensor stream_;
  Tensor embedded_;
  std::vector<Input> inputs_;
  std::unique_ptr<Executor> executor_;
  int rows_ = 0;
};

}  // namespace nibble
