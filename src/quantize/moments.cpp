#include "quantize/moments.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "backends/cuda/gram.h"
#include "core/config.h"
#include "core/error.h"
#include "quantize/block_runner.h"
#include "quantize/products.h"

namespace nibble {
namespace {

constexpr const char* kStream = "stream";  // The piece that holds the residual stream after the blocks done so far.

std::string piece(int block) { return "moments-" + std::to_string(block); }

std::unique_ptr<Gram> make_gram([[maybe_unused]] const Calibration& calibration, int cols) {
#if NIBBLE_CUDA
  if (calibration.on_gpu()) return make_cuda_gram(cols);
#endif
  return make_cpu_gram(cols);
}

// Takes the stream through one block. `report` is told how many of its rows are done.
void record_block(const Calibration& calibration, int block, std::span<float> stream,
                  const std::function<void(int64_t)>& report) {
  const std::span tokens(calibration.text.tokens);
  const int64_t hidden = calibration.config.hidden;
  BlockRunner runner(calibration.backend, calibration.config, runnable_block(calibration, block), block,
                     calibration.text.length);
  const std::vector<BlockRunner::Input>& inputs = runner.inputs();
  std::vector<std::unique_ptr<Gram>> grams(inputs.size());
  for (size_t index = 0; index < inputs.size(); ++index)
    grams[index] = make_gram(calibration, inputs[index].tensor.cols);

  for (int64_t first = 0, rows = 0; first < std::ssize(tokens); first += rows) {
    rows = std::min<int64_t>(runner.batch_rows(), std::ssize(tokens) - first);
    const std::span<float> batch = stream.subspan(first * hidden, rows * hidden);
    runner.run(batch, tokens.subspan(first, rows));
    if (!std::ranges::all_of(batch, [](float value) { return std::isfinite(value); })) {
      throw InvalidInput("block {} gives values that are not finite; the source is damaged", block);
    }
    for (size_t index = 0; index < inputs.size(); ++index) runner.observe(inputs[index], *grams[index]);
    report(first + rows);
  }

  Checkpoint moments;
  std::deque<std::vector<float>> values;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const std::string& name = inputs[index].matrices.front();
    const std::unique_ptr<Gram> gram = std::move(grams[index]);
    std::vector<float>& products = values.emplace_back(gram->triangle());
    for (float& product : products) product /= static_cast<float>(tokens.size());
    moments.metadata.set(name, inputs[index].matrices);
    moments.tensors.push_back(borrowed(name + ".products", products));
    moments.tensors.push_back(borrowed(name + ".largest", values.emplace_back(gram->largest())));
  }
  calibration.work.write(piece(block), moments);
}

// A little more than the pieces of so many blocks take, with two copies of the stream.
int64_t bytes_needed(const Calibration& calibration, int blocks) {
  const ModelConfig& config = calibration.config;
  const int mixed = std::max(config.heads * config.head_size, config.deltanet.value_cols());
  const int64_t block = 2 * triangle_row(config.hidden) + triangle_row(mixed) + triangle_row(config.feed_forward);
  return ((blocks + 1) * block + 2 * std::ssize(calibration.text.tokens) * config.hidden) * int64_t{sizeof(float)};
}

}  // namespace

void record_moments(const Calibration& calibration) {
  const WorkFolder& work = calibration.work;
  const int blocks = calibration.blocks();
  if (work.has(piece(blocks - 1))) return;

  int first = 0;
  std::vector<float> stream;
  if (work.has(kStream)) {
    const Checkpoint saved = work.read(kStream);
    first = static_cast<int>(saved.metadata.get<int64_t>("blocks"));
    stream = decode(saved.tensors.at(0).load());
  } else {
    stream = embed(*calibration.source.find(kEmbedding), calibration.text.tokens);
  }
  work.require_space(bytes_needed(calibration, blocks - first));

  const int64_t tokens = std::ssize(calibration.text.tokens);
  for (int block = first; block < blocks; ++block) {
    record_block(calibration, block, stream, [&](int64_t rows) {
      calibration.progress("Measuring activations", (block - first) * tokens + rows, (blocks - first) * tokens);
    });
    Checkpoint saved{.tensors = {borrowed(kStream, stream)}};
    saved.metadata.set("blocks", block + 1);
    block + 1 < blocks ? work.write(kStream, saved) : work.erase(kStream);
  }
}

std::vector<Moments> read_moments(const Calibration& calibration, int block) {
  const Checkpoint saved = calibration.work.read(piece(block));
  std::vector<Moments> all;
  for (const auto& [name, matrices] : saved.metadata.entries()) {
    all.push_back({saved.metadata.get<std::vector<std::string>>(name), saved.find(name + ".products")->load(),
                   saved.find(name + ".largest")->load()});
  }
  return all;
}

}  // namespace nibble
