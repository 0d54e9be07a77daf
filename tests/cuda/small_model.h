#pragma once

#include <vector>

#include "selftest/ingredients.h"

namespace nibble::cuda {

// A DeltaNet layer and an attention layer, whose residual stream is the program's first tensor.
inline Program small_model(int width, int vocabulary) {
  using enum Format;
  using enum Linear::Epilogue;
  using selftest::Segment;
  Program program;
  const Tensor stream = program.tensor(width, true);
  program.ops.emplace_back(Embed{selftest::random_weight({kQ3K, vocabulary, 3, 20}, width, 1), stream});
  const auto read = [&](const std::vector<Segment>& segments, Linear::Epilogue epilogue) {
    Linear& linear = selftest::add_linear(program, stream, segments, epilogue, false);
    linear.norm = selftest::random_norm(width);
    return linear.out;
  };
  const auto add = [&](Tensor in) {
    selftest::add_linear(program, in, {{kGqh4, width, 3, 0.5F}}, kAdd, false, stream);
  };
  const selftest::DeltaNetShape deltanet{2, 6};
  const Segment keys{kGqh4, deltanet.key_cols()};
  const Tensor projected = read({keys, keys, {kGqh4, 2 * deltanet.value_cols()}, {kQ8_0, 12}}, kStore);
  std::vector<SharedWeight>& segments = std::get<Linear>(program.ops.back()).segments;
  segments[1] = segments[0];  // Keeps k · q away from 0; see add_deltanet.
  add(selftest::add_deltanet(program, projected, deltanet, false));
  add(read({{kGqh3, 1280}, {kGqh3, 1280, 4}}, kSwiGlu));
  const selftest::AttentionShape attention{2, 6, 256, 64, false, true, true};
  add(selftest::add_attention(program, read({{kGqh4, attention.in_cols()}}, kStore), attention, false));
  return program;
}

}  // namespace nibble::cuda
