// Calibration takes a model apart into sublayers, and passes the whole text through one before it loads the next.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ops/gram.h"
#include "quantize/calibration.h"

namespace nibble {

struct Sublayer {
  enum class Kind {
    kMtpInput,  // Joins the stream with the tokens' embeddings.
    kMixer,     // Attention or DeltaNet.
    kFeedForward,
    kHead,  // Only its input is computed, and the stream stays as it is.
  };

  int block = 0;
  Kind kind = Kind::kMixer;
};

// In the order in which they run. The head belongs to the last layer.
std::vector<Sublayer> sublayers_of(const ModelConfig& config, int block);

// The residual stream before the first layer: a row for each token.
std::vector<float> embed(const Weight& embedding, std::span<const int32_t> tokens);

// The weights, with a block's matrices in the form that calibration runs. A CPU multiplies Q8_0 much faster than
// floats, and statistics do not feel its error.
Checkpoint runnable_block(const Calibration& calibration, const Checkpoint& weights, int block);

// One sublayer, alone on a back end. The stream passes through it in batches of whole windows.
class SublayerRunner {
 public:
  enum class Extent { kWhole, kToFirstInput };

  // What some matrices multiply, after any norm.
  struct Input {
    std::vector<std::string> matrices;
    Tensor tensor;
    bool writes_stream = false;  // Then there is one matrix.
  };

  SublayerRunner(const Backend& backend, const ModelConfig& config, const Checkpoint& weights, Sublayer sublayer,
                 int window, Extent extent = Extent::kWhole);

  int batch_rows() const { return limits_.prompt_rows; }
  const std::vector<Input>& inputs() const { return inputs_; }

  // Takes a batch of the stream through the sublayer. Only an MTP block's input needs the tokens.
  void run(std::span<const float> stream, std::span<const int32_t> tokens = {});
  // Any number of windows, in place.
  void run_all(std::span<float> stream);

  // These concern the batch that ran last. The first throws InvalidInput for values that are not finite.
  void read_output(std::span<float> stream) const;
  void observe(const Input& input, Gram& gram, std::span<const float> targets = {}) const;
  void add_squares(const Input& input, std::span<float> sums) const;

  // For `observe`, on the same device. Targets are as wide as the stream.
  std::unique_ptr<Gram> make_gram(const Input& input, bool with_targets = false) const;

 private:
  Program record(const Checkpoint& weights, const ModelConfig& config, Extent extent);
  std::vector<float> factors(const Input& input) const;

  Sublayer sublayer_;
  bool on_gpu_;
  Weight embedding_;
  Limits limits_;
  Tensor stream_;
  Tensor embedded_;
  std::vector<Input> inputs_;
  std::unique_ptr<Executor> executor_;
  std::vector<float> lengths_;  // Of the rows of the stream that ran last.
};

}  // namespace nibble
