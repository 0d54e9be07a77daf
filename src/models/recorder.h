#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "io/checkpoint.h"
#include "models/config.h"
#include "ops/ops.h"

namespace nibble {

// Appends the layers of one checkpoint to a program. It reads the checkpoint's vectors; the back end reads the
// matrices.
class Recorder {
 public:
  using Names = std::initializer_list<std::string_view>;

  // Where a sublayer takes its input from, and where its result goes.
  struct Ends {
    Tensor in;
    std::optional<Norm> norm;
    Tensor out;
    Linear::Epilogue epilogue = Linear::Epilogue::kAdd;
  };

  Recorder(Program& program, const Checkpoint& checkpoint, const ModelConfig& config);

  const ModelConfig& config() const { return config_; }

  // The usual ends: through a block's norm, and back onto the stream.
  Ends residual(Tensor stream, int block, std::string_view norm_name) const;

  // A whole layer on the residual stream, and its two halves.
  void layer(int block, Tensor stream);
  void mixer(int block, Tensor stream);
  void feed_forward(int block, Tensor stream);

  void attention(int block, const Ends& ends, const Sight& sight = {}, std::optional<int> cache_of = {});
  void deltanet(int block, const Ends& ends);
  void feed_forward(int block, const Ends& ends);
  // Only the keys and values of a block's attention. Returns the operator that holds them.
  int fill_cache(int block, Tensor in, const Norm& norm);

  // Returns the operator's index.
  int emit(Op op);
  Tensor tensor(int cols, bool visible = false) { return program_.tensor(cols, visible); }
  // All layers of a pass share one tensor for each role and width.
  Tensor scratch(std::string_view role, int cols);
  void start_pass() { scratch_.clear(); }

  // By a tensor's whole name. A matrix is the same pointer each time.
  SharedWeight matrix(const std::string& name);
  std::vector<float> values(const std::string& name) const;
  Norm norm(const std::string& name) const { return {values(name), config_.epsilon}; }
  Norm norm(int block, std::string_view name) const { return norm(block_tensor(block, name) + ".weight"); }

 private:
  Attention attention_over(int block, Tensor in) const;
  // The input times each of the matrices, side by side.
  Tensor project(int block, const Ends& ends, Names matrices);
  void linear(int block, const Ends& ends, Names matrices);

  Program& program_;
  const Checkpoint& checkpoint_;
  const ModelConfig& config_;
  Rope rope_;
  std::map<std::pair<std::string_view, int>, Tensor> scratch_;
  std::map<std::string, SharedWeight> matrices_;
};

}  // namespace nibble
