#include "quantize/block_runner.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "models/drafter.h"
#include "quantize/recipe.h"

namespace nibble {
namespace {

constexpr int kBatchRows = 2048;

Limits limits_for(int window) {
  const int windows = std::clamp(kBatchRows / window, 1, kMaxDecodeRows);
  return {.slots = windows,
          .pages = windows * ceil_div(window, kPageTokens),
          .context = window,
          .prompt_rows = windows * window};
}

}  // namespace

std::vector<float> embed(const Weight& embedding, std::span<const int32_t> tokens) {
  const Matrix table = embedding.load();
  std::vector<float> stream(tokens.size() * table.cols);
  for (size_t row = 0; row < tokens.size(); ++row) {
    decode_row(table, tokens[row], std::span(stream).subspan(row * table.cols));
  }
  return stream;
}

Checkpoint runnable_block(const Calibration& calibration, int block) {
  Checkpoint weights{.tensors = calibration.source.tensors};
  if (calibration.on_gpu()) return weights;
  for (Weight& weight : weights.tensors) {
    if (weight.name.starts_with(block_tensor(block, "")) && weight.rows() > 1 &&
        is_smaller(Format::kQ8_0, weight.format) && weight.cols() % info(Format::kQ8_0).block_weights == 0) {
      weight = encoded_on_load(weight, Format::kQ8_0);
    }
  }
  return weights;
}

BlockRunner::BlockRunner(const Backend& backend, const ModelConfig& config, const Checkpoint& weights, int block,
                         int window)
    : embedding_(*weights.find(kEmbedding)), limits_(limits_for(window)) {
  executor_ = backend.load(record(weights, config, block), limits_);
}

Program BlockRunner::record(const Checkpoint& weights, const ModelConfig& config, int block) {
  Program program;
  Recorder model(program, weights, config);
  stream_ = model.tensor(config.hidden, /*visible=*/true);
  if (block == config.layers) {
    embedded_ = model.tensor(config.hidden, /*visible=*/true);
    record_mtp_input(model, embedded_, stream_);
  }
  model.layer(block, stream_);

  const auto expose = [&](Tensor in, const std::optional<Norm>& norm) {
    const Tensor tensor = norm ? model.tensor(in.cols) : in;
    if (norm) model.emit(Normalize{in, *norm, tensor});
    program.tensors[tensor.id].visible = true;
    return tensor;
  };
  for (Op& op : std::exchange(program.ops, {})) {
    if (const auto* linear = std::get_if<Linear>(&op)) {
      Input& input = inputs_.emplace_back(Input{.tensor = expose(linear->in, linear->norm)});
      for (const SharedWeight& segment : linear->segments) input.matrices.push_back(segment->name);
    }
    model.emit(std::move(op));
  }
  if (block == config.layers - 1) {
    inputs_.push_back({{head_name(config)}, expose(stream_, model.norm("output_norm.weight"))});
  }
  return program;
}

void BlockRunner::run(std::span<float> stream, std::span<const int32_t> tokens) {
  rows_ = static_cast<int>(stream.size() / stream_.cols);
  std::vector<SequenceState> sequences(rows_ / limits_.context);
  Batch batch{.kind = RowKind::kPrompt, .tokens = std::vector<int32_t>(rows_)};
  const int pages = limits_.pages / limits_.slots;
  for (int slot = 0; SequenceState & sequence : sequences) {
    sequence = {.slot = slot, .pages = std::vector<int32_t>(pages)};
    std::iota(sequence.pages.begin(), sequence.pages.end(), slot++ * pages);
    batch.spans.push_back({.sequence = &sequence, .rows = limits_.context});
  }
  if (embedded_) executor_->write(embedded_, embed(embedding_, tokens));
  executor_->write(stream_, stream);
  executor_->submit(batch);
  executor_->collect();
  std::ranges::copy(executor_->read(stream_, rows_), stream.begin());
}

void BlockRunner::run_all(std::span<float> stream) {
  const size_t batch = size_t{1} * batch_rows() * stream_.cols;
  for (size_t first = 0; first < stream.size(); first += batch)
    run(stream.subspan(first, std::min(batch, stream.size() - first)));
}

}  // namespace nibble
