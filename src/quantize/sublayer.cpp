#include "quantize/sublayer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "backends/cuda/gram.h"
#include "core/config.h"
#include "core/error.h"
#include "core/parallel.h"
#include "models/drafter.h"
#include "quantize/products.h"
#include "quantize/recipe.h"

namespace nibble {
namespace {

using enum Sublayer::Kind;

constexpr int kBatchRows = 2048;
// An error in the stream counts relative to the row's length, which the next norm divides by. A few rows, the attention
// sinks, are hundreds of times as long as the rest and would swamp the statistics. So rows count for less from this
// multiple of the median length on.
constexpr float kLongRow = 1.4F;

Limits limits_for(int window) {
  const int windows = std::clamp(kBatchRows / window, 1, kMaxDecodeRows);
  return {.slots = windows,
          .pages = windows * ceil_div(window, kPageTokens),
          .context = window,
          .prompt_rows = windows * window};
}

std::vector<float> row_lengths(std::span<const float> values, int cols) {
  std::vector<float> lengths(values.size() / cols);
  parallel_for(std::ssize(lengths), rows_per_task(cols), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* first = &values[row * cols];
      float squares = 0;
#pragma omp simd reduction(+ : squares)
      for (int col = 0; col < cols; ++col) squares += first[col] * first[col];
      lengths[row] = std::sqrt(squares);
    }
  });
  return lengths;
}

}  // namespace

std::vector<Sublayer> sublayers_of(const ModelConfig& config, int block) {
  std::vector<Sublayer> sublayers = {{block, kMixer}, {block, kFeedForward}};
  if (block == config.layers - 1) sublayers.push_back({block, kHead});
  if (block == config.layers) sublayers.insert(sublayers.begin(), {block, kMtpInput});
  return sublayers;
}

std::vector<float> embed(const Weight& embedding, std::span<const int32_t> tokens) {
  const Matrix table = embedding.load();
  std::vector<float> stream(tokens.size() * table.cols);
  parallel_for(std::ssize(tokens), rows_per_task(table.cols), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      decode_row(table, tokens[row], std::span(stream).subspan(row * table.cols));
  });
  return stream;
}

Checkpoint runnable_block(const Calibration& calibration, const Checkpoint& weights, int block) {
  Checkpoint runnable{.tensors = weights.tensors};
  if (is_gpu(calibration.backend)) return runnable;
  for (Weight& weight : runnable.tensors) {
    if (weight.name.starts_with(block_tensor(block, "")) && weight.rows() > 1 &&
        is_smaller(Format::kQ8_0, weight.format) && weight.cols() % info(Format::kQ8_0).block_weights == 0) {
      weight = encoded_on_load(weight, Format::kQ8_0);
    }
  }
  return runnable;
}

SublayerRunner::SublayerRunner(const Backend& backend, const ModelConfig& config, const Checkpoint& weights,
                               Sublayer sublayer, int window, Extent extent)
    : sublayer_(sublayer),
      on_gpu_(is_gpu(backend)),
      embedding_(*weights.find(kEmbedding)),
      limits_(limits_for(window)) {
  executor_ = backend.load(record(weights, config, extent), limits_);
}

Program SublayerRunner::record(const Checkpoint& weights, const ModelConfig& config, Extent extent) {
  Program program;
  Recorder model(program, weights, config);
  stream_ = model.tensor(config.hidden, /*visible=*/true);
  const auto expose = [&](Tensor in, const std::optional<Norm>& norm) {
    const Tensor tensor = norm ? model.tensor(in.cols) : in;
    if (norm) model.emit(Normalize{in, *norm, tensor});
    program.tensors[tensor.id].visible = true;
    return tensor;
  };
  switch (sublayer_.kind) {
    case kMtpInput:
      embedded_ = model.tensor(config.hidden, /*visible=*/true);
      record_mtp_input(model, embedded_, stream_);
      break;
    case kMixer: model.mixer(sublayer_.block, stream_); break;
    case kFeedForward: model.feed_forward(sublayer_.block, stream_); break;
    case kHead: inputs_.push_back({{head_name(config)}, expose(stream_, model.norm("output_norm.weight"))}); break;
  }

  for (Op& op : std::exchange(program.ops, {})) {
    if (const auto* linear = std::get_if<Linear>(&op)) {
      Input& input = inputs_.emplace_back(Input{{}, expose(linear->in, linear->norm), linear->out == stream_});
      for (const SharedWeight& segment : linear->segments) input.matrices.push_back(segment->name);
      if (extent == Extent::kToFirstInput) break;
    }
    model.emit(std::move(op));
  }
  return program;
}

void SublayerRunner::run(std::span<const float> stream, std::span<const int32_t> tokens) {
  lengths_ = row_lengths(stream, stream_.cols);
  std::vector<SequenceState> sequences(lengths_.size() / limits_.context);
  Batch batch{.kind = RowKind::kPrompt, .tokens = std::vector<int32_t>(lengths_.size())};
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
}

void SublayerRunner::run_all(std::span<float> stream) {
  const size_t batch = size_t{1} * batch_rows() * stream_.cols;
  for (size_t first = 0; first < stream.size(); first += batch) {
    const std::span<float> rows = stream.subspan(first, std::min(batch, stream.size() - first));
    run(rows);
    read_output(rows);
  }
}

void SublayerRunner::read_output(std::span<float> stream) const {
  executor_->read_into(stream_, stream);
  if (!std::ranges::all_of(row_lengths(stream, stream_.cols), [](float length) { return std::isfinite(length); })) {
    throw InvalidInput("block {} gives values that are not finite; the source is damaged", sublayer_.block);
  }
}

std::vector<float> SublayerRunner::factors(const Input& input) const {
  std::vector<float> factors(lengths_.size(), 1);
  if (!input.writes_stream || sublayer_.kind == kMtpInput) return factors;
  std::vector<float> sorted = lengths_;
  std::ranges::sort(sorted);
  const float limit = kLongRow * sorted[sorted.size() / 2];
  for (size_t row = 0; row < factors.size(); ++row) {
    if (lengths_[row] > limit) factors[row] = limit / lengths_[row];
  }
  return factors;
}

void SublayerRunner::observe(const Input& input, Gram& gram, std::span<const float> targets) const {
  gram.add(*executor_, input.tensor, factors(input), targets);
}

void SublayerRunner::add_squares(const Input& input, std::span<float> sums) const {
  const std::vector<float> values = executor_->read(input.tensor, static_cast<int>(lengths_.size()));
  for (const float* row = values.data(); const float factor : factors(input)) {
#pragma omp simd
    for (size_t col = 0; col < sums.size(); ++col) sums[col] += factor * factor * row[col] * row[col];
    row += sums.size();
  }
}

std::unique_ptr<Gram> SublayerRunner::make_gram(const Input& input, bool with_targets) const {
  const Gram::Shape shape{input.tensor.cols, with_targets ? stream_.cols : 0, batch_rows()};
#if NIBBLE_CUDA
  if (on_gpu_) return make_cuda_gram(shape);
#endif
  return make_cpu_gram(shape);
}

}  // namespace nibble
