// The text passes through the source and through the model as far as it is quantised, side by side. Each matrix is
// rounded for the inputs that it will really get, and one that writes the stream aims at the source's stream.
#include "quantize/calibrated.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/parallel.h"
#include "quantize/products.h"
#include "quantize/refit.h"
#include "quantize/shared_input.h"
#include "quantize/sublayer.h"

namespace nibble {
namespace {

using Input = SublayerRunner::Input;

constexpr const char* kStreams = "streams";
constexpr int kPasses = 4;      // Of the text through each sublayer.
constexpr int kFoldSample = 4;  // A fold needs only the sizes of the inputs, which one batch in so many shows.

std::string block_piece(int block) { return "block-" + std::to_string(block); }

struct Streams {
  int blocks = 0;  // That they have been through.
  std::vector<float> source;
  std::vector<float> quantised;

  static Streams read(const Checkpoint& saved) {
    return {static_cast<int>(saved.metadata.get<int64_t>("blocks")), decode(saved.find("source")->load()),
            decode(saved.find("quantised")->load())};
  }
  Checkpoint piece() const {
    Checkpoint saved{.tensors = {borrowed("source", source), borrowed("quantised", quantised)}};
    saved.metadata.set("blocks", blocks);
    return saved;
  }
};

// What the runner's output lacks of the source's stream.
void read_lack(const SublayerRunner& runner, std::span<const float> source, std::vector<float>& lacking) {
  lacking.resize(source.size());
  runner.read_output(lacking);
  parallel_for(std::ssize(source), 1 << 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) lacking[i] = source[i] - lacking[i];
  });
}

// Encodes one sublayer in `weights`, and takes the streams through it.
class SublayerEncoder {
 public:
  // `report` is told how many rows the passes have done together.
  SublayerEncoder(const Calibration& calibration, const std::vector<Assignment>& assignments, Sublayer sublayer,
                  Checkpoint& weights, Streams& streams, std::function<void(int64_t)> report)
      : calibration_(calibration),
        assignments_(assignments),
        sublayer_(sublayer),
        weights_(weights),
        streams_(streams),
        report_(std::move(report)) {}

  void encode() {
    if (sublayer_.kind == Sublayer::Kind::kHead) return encode_readers();
    const std::vector<Input> inputs = run_source();
    if (!inputs.front().writes_stream) encode_readers();
    encode_writer();
    SublayerRunner runner = load();
    for (const Rows& batch : batches(runner)) {
      run(runner, streams_.quantised, batch);
      runner.read_output(rows_of(streams_.quantised, batch));
    }
  }

 private:
  struct Rows {
    int64_t first;
    int64_t count;
  };

  // Also makes the fold of the matrix that writes the stream, because that changes the rows of one before it.
  std::vector<Input> run_source() {
    SublayerRunner runner = load();
    const Input& last = runner.inputs().back();
    std::vector<float> squares(last.tensor.cols);
    for (int index = 0; const Rows& batch : batches(runner)) {
      run(runner, streams_.source, batch);
      runner.read_output(rows_of(streams_.source, batch));
      if (index++ % kFoldSample == 0) runner.add_squares(last, squares);
    }
    apply_fold(choose_fold(weights_, calibration_.config, last.matrices, squares), weights_);
    return runner.inputs();
  }

  // The matrices that read the stream. Refitting these too gains nothing.
  void encode_readers() {
    SublayerRunner runner = load(SublayerRunner::Extent::kToFirstInput);
    const Input& input = runner.inputs().front();
    const std::unique_ptr<Gram> gram = runner.make_gram(input);
    for (const Rows& batch : batches(runner)) {
      run(runner, streams_.quantised, batch);
      runner.observe(input, *gram);
    }
    SharedInput shared(*gram);
    apply_fold(shared.fold(weights_, calibration_.config, input.matrices), weights_);
    for (const std::string& name : input.matrices) encode_matrix(shared, name);
  }

  void encode_writer() {
    std::optional<SublayerRunner> runner = load();
    const Input input = runner->inputs().back();
    const std::string& name = input.matrices.front();
    // A format as fine as the copy of the source that runs would only learn that copy's errors.
    const Format format = assignment_of(name, assignments_).format;
    const bool refits =
        info(format).block_weights > 1 && is_smaller(format, Format::kQ8_0) && input.tensor.cols % kPanel == 0;
    std::unique_ptr<Gram> gram = runner->make_gram(input, /*with_targets=*/refits);
    const std::vector<Rows> all = batches(*runner);
    std::array<std::vector<float>, 2> halves;
    std::vector<float> lacking;
    for (size_t half = 0; half < halves.size(); ++half) {
      for (size_t index = half; index < all.size(); index += halves.size()) {
        run(*runner, streams_.quantised, all[index]);
        if (refits) read_lack(*runner, rows_of(streams_.source, all[index]), lacking);
        runner->observe(input, *gram, lacking);
      }
      halves[half] = gram->take_target_products();
    }
    runner.reset();
    const SharedInput shared(*std::exchange(gram, nullptr));
    encode_matrix(shared, name, refits ? refit_shifts(*shared.metric(), std::move(halves)) : std::vector<float>());
  }

  void encode_matrix(const SharedInput& shared, const std::string& name, std::span<const float> shifts = {}) {
    Weight& weight = tensor_in(weights_, name);
    weight = shared.encode(weight, assignment_of(name, assignments_).format, shifts);
    report_(rows_done_);
  }

  SublayerRunner load(SublayerRunner::Extent extent = SublayerRunner::Extent::kWhole) const {
    return {calibration_.backend,
            calibration_.config,
            runnable_block(calibration_, weights_, sublayer_.block),
            sublayer_,
            calibration_.text.length,
            extent};
  }

  std::vector<Rows> batches(const SublayerRunner& runner) const {
    const int64_t tokens = std::ssize(calibration_.text.tokens);
    std::vector<Rows> all;
    for (int64_t first = 0; first < tokens; first += runner.batch_rows()) {
      all.push_back({first, std::min<int64_t>(runner.batch_rows(), tokens - first)});
    }
    return all;
  }

  std::span<float> rows_of(std::span<float> stream, const Rows& batch) const {
    return stream.subspan(batch.first * calibration_.config.hidden, batch.count * calibration_.config.hidden);
  }

  void run(SublayerRunner& runner, std::span<float> stream, const Rows& batch) {
    runner.run(rows_of(stream, batch), std::span(calibration_.text.tokens).subspan(batch.first, batch.count));
    report_(rows_done_ += batch.count);
  }

  const Calibration& calibration_;
  const std::vector<Assignment>& assignments_;
  Sublayer sublayer_;
  Checkpoint& weights_;
  Streams& streams_;
  std::function<void(int64_t)> report_;
  int64_t rows_done_ = 0;
};

// The block whose piece holds a tensor. A tied embedding is encoded as the head.
int piece_of(const std::string& name, const ModelConfig& config) {
  if (name.starts_with("blk.")) return block_of(name);
  return name == kEmbedding && !config.tied_head ? 0 : config.layers - 1;
}

int64_t bytes_needed(const Calibration& calibration, const std::vector<Assignment>& assignments, int first_block) {
  // The streams are there twice while they are replaced.
  int64_t bytes = 4 * std::ssize(calibration.text.tokens) * calibration.config.hidden * int64_t{sizeof(float)};
  for (const auto& [tensor, wanted, format, super_weight] : assignments) {
    if (piece_of(tensor.name, calibration.config) >= first_block) bytes += Weight{"", format, tensor.shape}.bytes();
  }
  return bytes;
}

void encode_missing_blocks(const Calibration& calibration, const std::vector<Assignment>& assignments,
                           const WorkFolder& work, int first_missing) {
  const ModelConfig& config = calibration.config;
  Streams streams = work.has(kStreams) ? Streams::read(work.read(kStreams)) : Streams{};
  if (streams.blocks > first_missing) streams = {};
  work.require_space(bytes_needed(calibration, assignments, streams.blocks));

  const int64_t sublayer_rows = kPasses * std::ssize(calibration.text.tokens);
  int64_t total = 0;
  for (int block = streams.blocks; block < calibration.blocks(); ++block) {
    total += sublayer_rows * std::ssize(sublayers_of(config, block));
  }
  OccasionalSaver saver(work, kStreams);
  for (int64_t done = 0; streams.blocks < calibration.blocks();) {
    const int block = streams.blocks++;
    Checkpoint weights{.tensors = calibration.source.tensors};
    if (block == 0) {
      Weight& embedding = tensor_in(weights, kEmbedding);
      streams.source = embed(embedding, calibration.text.tokens);
      const Format format = config.tied_head ? embedding.format : assignment_of(kEmbedding, assignments).format;
      embedding = resident(kEmbedding, encoded_on_load(embedding, format).load());
      streams.quantised = embed(embedding, calibration.text.tokens);
    }
    for (const Sublayer sublayer : sublayers_of(config, block)) {
      const auto report = [&](int64_t rows) { calibration.progress("Quantising", done + rows, total); };
      SublayerEncoder(calibration, assignments, sublayer, weights, streams, report).encode();
      report(sublayer_rows);
      done += sublayer_rows;
    }
    std::erase_if(weights.tensors, [&](const Weight& weight) { return piece_of(weight.name, config) != block; });
    work.write(block_piece(block), weights);
    if (streams.blocks < calibration.blocks()) saver.save(streams.piece());
  }
}

}  // namespace

std::vector<Weight> encode_blocks(const Calibration& calibration, const std::vector<Assignment>& assignments) {
  std::string formats;
  for (const Assignment& assigned : assignments) formats.append(info(assigned.format).name).append(" ");
  const WorkFolder work = calibration.work.with(formats);
  int done = 0;
  while (work.has(block_piece(done))) ++done;
  if (done < calibration.blocks()) encode_missing_blocks(calibration, assignments, work, done);
  work.erase(kStreams);

  std::vector<Weight> tensors;
  for (int block = 0; block < calibration.blocks(); ++block) {
    std::ranges::move(work.read(block_piece(block)).tensors, std::back_inserter(tensors));
  }
  return tensors;
}

}  // namespace nibble
