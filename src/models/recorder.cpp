#include "models/recorder.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "core/error.h"
#include "models/rope.h"

namespace nibble {

Recorder::Recorder(Program& program, const Checkpoint& checkpoint, const ModelConfig& config)
    : program_(program),
      checkpoint_(checkpoint),
      config_(config),
      rope_(make_rope(config.rope, config.rope_divisors ? values("rope_freqs.weight") : std::vector<float>())) {}

Recorder::Ends Recorder::residual(Tensor stream, int block, std::string_view norm_name) const {
  return {stream, norm(block, norm_name), stream};
}

void Recorder::layer(int block, Tensor stream) {
  mixer(block, stream);
  feed_forward(block, stream);
}

void Recorder::mixer(int block, Tensor stream) {
  const Ends ends = residual(stream, block, "attn_norm");
  config_.has_attention(block) ? attention(block, ends) : deltanet(block, ends);
}

void Recorder::feed_forward(int block, Tensor stream) {
  feed_forward(block, residual(stream, block, config_.feed_forward_norm));
}

void Recorder::attention(int block, const Ends& ends, const Sight& sight, std::optional<int> cache_of) {
  const Tensor attended = scratch("mixed", config_.heads * config_.head_size);
  Attention op = attention_over(block, project(block, ends, {"attn_q", "attn_k", "attn_v"}));
  op.heads = config_.heads;
  op.gated = config_.gated_attention;
  if (config_.head_norms) op.query_norm = norm(block, "attn_q_norm");
  op.out = attended;
  op.sight = sight;
  op.state_of = cache_of;
  emit(std::move(op));
  linear(block, {attended, std::nullopt, ends.out, ends.epilogue}, {"attn_output"});
}

int Recorder::fill_cache(int block, Tensor in, const Norm& norm) {
  return emit(attention_over(block, project(block, {in, norm}, {"attn_k", "attn_v"})));
}

Attention Recorder::attention_over(int block, Tensor in) const {
  return {.in = in,
          .kv_heads = config_.kv_heads,
          .head_size = config_.head_size,
          .key_norm = config_.head_norms ? std::optional(norm(block, "attn_k_norm")) : std::nullopt,
          .rope = rope_};
}

void Recorder::deltanet(int block, const Ends& ends) {
  const DeltaNetConfig& shape = config_.deltanet;
  const Tensor recalled = scratch("mixed", shape.value_cols());
  emit(DeltaNet{.in = project(block, ends, {"attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"}),
                .key_heads = shape.key_heads,
                .value_heads = shape.value_heads,
                .key_size = shape.key_size,
                .value_size = shape.value_size,
                .convolution = values(block_tensor(block, "ssm_conv1d.weight")),
                .decay = values(block_tensor(block, "ssm_a")),
                .step_bias = values(block_tensor(block, "ssm_dt.bias")),
                .norm = norm(block, "ssm_norm"),
                .out = recalled});
  linear(block, {recalled, std::nullopt, ends.out, ends.epilogue}, {"ssm_out"});
}

void Recorder::feed_forward(int block, const Ends& ends) {
  const Tensor gated = scratch("gated", config_.feed_forward);
  linear(block, {ends.in, ends.norm, gated, Linear::Epilogue::kSwiGlu}, {"ffn_gate", "ffn_up"});
  linear(block, {gated, std::nullopt, ends.out, ends.epilogue}, {"ffn_down"});
}

Tensor Recorder::project(int block, const Ends& ends, Names matrices) {
  int cols = 0;
  for (const std::string_view name : matrices) {
    cols += static_cast<int>(matrix(block_tensor(block, name) + ".weight")->rows());
  }
  const Tensor out = scratch("projected", cols);
  linear(block, {ends.in, ends.norm, out, Linear::Epilogue::kStore}, matrices);
  return out;
}

void Recorder::linear(int block, const Ends& ends, Names matrices) {
  Linear op{.in = ends.in, .norm = ends.norm, .epilogue = ends.epilogue, .out = ends.out};
  for (const std::string_view name : matrices) {
    op.segments.push_back(matrix(block_tensor(block, name) + ".weight"));
    if (const std::string bias = block_tensor(block, name) + ".bias"; checkpoint_.find(bias)) {
      std::ranges::copy(values(bias), std::back_inserter(op.bias));
    }
  }
  emit(std::move(op));
}

int Recorder::emit(Op op) {
  program_.ops.push_back(std::move(op));
  return static_cast<int>(program_.ops.size()) - 1;
}

Tensor Recorder::scratch(std::string_view role, int cols) {
  Tensor& known = scratch_[{role, cols}];
  if (!known) known = tensor(cols);
  return known;
}

SharedWeight Recorder::matrix(const std::string& name) {
  SharedWeight& known = matrices_[name];
  if (!known) known = std::make_shared<const Weight>(*checkpoint_.find(name));
  return known;
}

std::vector<float> Recorder::values(const std::string& name) const {
  std::vector<float> result = decode(checkpoint_.find(name)->load());
  if (!std::ranges::all_of(result, [](float value) { return std::isfinite(value); })) {
    throw InvalidInput("the tensor {} holds a value that is not finite; the file is damaged", name);
  }
  return result;
}

}  // namespace nibble
