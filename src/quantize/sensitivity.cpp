// Each matrix in turn is quantised alone, and the change that this makes to its sublayer's output is followed to the
// logits. The changed copies of a short sample, the probes, travel through the later layers together, so that the model
// is still read only once.
#include "quantize/sensitivity.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "quantize/divergence.h"
#include "quantize/shared_input.h"
#include "quantize/sublayer.h"

namespace nibble {
namespace {

// The cost of a sensitivity that is off by a factor is of second order, so a small sample does.
constexpr int kSampleWindows = 3;
constexpr int kSampleLength = 128;
// One matrix's real change would drown in the rounding of later layers' activations. So it is scaled to this share of
// the stream's length, about what a whole model in four bits causes, and its divergence is scaled back.
constexpr double kProbeSize = 0.15;

constexpr const char* kProbes = "probes";
constexpr const char* kResult = "sensitivities";

struct Probes {
  int layers = 0;  // That they have been through.
  std::vector<std::string> matrices;
  std::vector<double> factors;  // From each one's divergence to its matrix's sensitivity.
  std::vector<float> streams;   // The unchanged sample, and then each probe.
  std::vector<float> text;      // The stream of the text for which the matrices are rounded.

  static Probes read(const Checkpoint& saved) {
    return {static_cast<int>(saved.metadata.get<int64_t>("layers")),
            saved.metadata.get<std::vector<std::string>>("matrices"),
            saved.metadata.get<std::vector<double>>("factors"), decode(saved.find("streams")->load()),
            decode(saved.find("text")->load())};
  }
  Checkpoint piece() const {
    Checkpoint saved{.tensors = {borrowed("streams", streams), borrowed("text", text)}};
    saved.metadata.set("layers", layers);
    saved.metadata.set("matrices", matrices);
    saved.metadata.set("factors", factors);
    return saved;
  }
};

Windows sample_of(const Windows& text) {
  Windows sample{std::min(kSampleLength, text.length)};
  const int count = std::min(kSampleWindows, text.count());
  for (int64_t index = 0; index < count; ++index) {
    const auto first = text.tokens.begin() + (2 * index + 1) * text.count() / 2 / count * text.length;
    sample.tokens.insert(sample.tokens.end(), first, first + sample.length);
  }
  return sample;
}

// Moments for this pass need only be roughly right, so it takes windows from all over the text until it has two or
// more tokens for each column of the widest matrices.
std::vector<int32_t> thinned(const Windows& text, const ModelConfig& config) {
  const int step = std::max(1, text.count() / ceil_div(2 * config.feed_forward, text.length));
  std::vector<int32_t> tokens;
  for (int64_t window = step - 1; window < text.count(); window += step) {
    std::copy_n(&text.tokens[window * text.length], text.length, std::back_inserter(tokens));
  }
  return tokens;
}

// The mean over the rows of |changed − stream|² / |stream|².
double relative_change(std::span<const float> changed, std::span<const float> stream, size_t cols) {
  double sum = 0;
  for (size_t first = 0; first < stream.size(); first += cols) {
    double change = 0;
    double length = 0;
    for (size_t i = first; i < first + cols; ++i) {
      change += std::pow(changed[i] - stream[i], 2);
      length += std::pow(stream[i], 2);
    }
    if (length > 0) sum += change / length;
  }
  return sum * static_cast<double>(cols) / static_cast<double>(stream.size());
}

// The source, with one matrix as quantisation would leave it.
Checkpoint with_quantised(const Checkpoint& source, const SharedInput& input, const Fold& fold, const std::string& name,
                          Format format) {
  Checkpoint changed{.tensors = source.tensors};
  Weight& weight = tensor_in(changed, name);
  const Weight encoded = input.encode(resident(name, rescaled(weight.load(), fold.scales)), format);
  weight = resident(name, rescaled(encoded.load(), inverses(fold.scales)));
  return changed;
}

// Takes the text through a sublayer. Returns the moments of each of the runner's inputs.
std::vector<std::unique_ptr<Gram>> observe_text(SublayerRunner& runner, int64_t cols, std::span<float> text,
                                                const std::function<void()>& report) {
  std::vector<std::unique_ptr<Gram>> grams;
  for (const SublayerRunner::Input& input : runner.inputs()) grams.push_back(runner.make_gram(input));
  while (!text.empty()) {
    const std::span<float> batch = text.first(std::min<size_t>(text.size(), runner.batch_rows() * cols));
    runner.run_all(batch);
    for (size_t index = 0; index < grams.size(); ++index) runner.observe(runner.inputs()[index], *grams[index]);
    text = text.subspan(batch.size());
    report();
  }
  return grams;
}

void advance(const Calibration& calibration, const std::vector<Assignment>& assignments, Sublayer sublayer,
             const Windows& sample, const std::function<void()>& report, Probes& probes) {
  const ModelConfig& config = calibration.config;
  const size_t values = sample.tokens.size() * config.hidden;
  const std::vector<float> before(probes.streams.begin(), probes.streams.begin() + values);
  const Checkpoint runnable = runnable_block(calibration, calibration.source, sublayer.block);
  SublayerRunner(calibration.backend, config, runnable, sublayer, sample.length).run_all(probes.streams);
  const auto exact_output = [&](const Checkpoint& weights) {
    std::vector<float> stream = before;
    SublayerRunner(calibration.exact_backend, config, weights, sublayer, sample.length).run_all(stream);
    return stream;
  };
  const std::vector<float> unchanged = exact_output(calibration.source);

  SublayerRunner runner(calibration.backend, config, runnable, sublayer, calibration.text.length);
  std::vector<std::unique_ptr<Gram>> grams = observe_text(runner, config.hidden, probes.text, report);
  for (size_t index = 0; index < grams.size(); ++index) {
    const std::vector<std::string>& matrices = runner.inputs()[index].matrices;
    SharedInput input(*std::exchange(grams[index], nullptr));
    const Fold fold = input.fold(calibration.source, config, matrices);
    for (const std::string& name : matrices) {
      const Assignment& assigned = assignment_of(name, assignments);
      if (!is_allocated(assigned.tensor, config)) continue;
      const Format format = is_smaller(assigned.format, Format::kGqh3) ? Format::kGqh3 : assigned.format;
      const std::vector<float> changed = exact_output(with_quantised(calibration.source, input, fold, name, format));
      const double size = relative_change(changed, unchanged, config.hidden) / (kProbeSize * kProbeSize);
      const auto gain = static_cast<float>(size > 0 ? 1 / std::sqrt(size) : 0);
      for (size_t i = 0; i < values; ++i)
        probes.streams.push_back(probes.streams[i] + gain * (changed[i] - unchanged[i]));
      probes.matrices.push_back(name);
      probes.factors.push_back(size / gaussian_error(format));
      report();
    }
  }
}

Checkpoint measure(const Calibration& calibration, const std::vector<Assignment>& assignments) {
  const WorkFolder& work = calibration.work;
  const Windows sample = sample_of(calibration.text);
  const size_t values = sample.tokens.size() * calibration.config.hidden;
  const Weight& embedding = *calibration.source.find(kEmbedding);
  Probes probes = work.has(kProbes) ? Probes::read(work.read(kProbes))
                                    : Probes{.streams = embed(embedding, sample.tokens),
                                             .text = embed(embedding, thinned(calibration.text, calibration.config))};
  const int64_t total = std::ranges::count_if(
      assignments, [&](const Assignment& assigned) { return is_allocated(assigned.tensor, calibration.config); });
  probes.streams.reserve((total + 1) * values);
  // The piece is there twice while it is replaced.
  work.require_space(2 * static_cast<int64_t>((probes.streams.capacity() + probes.text.size()) * sizeof(float)));
  const int64_t first = std::ssize(probes.matrices);
  const auto report = [&] {
    calibration.progress("Measuring sensitivities", std::ssize(probes.matrices) - first, total - first);
  };
  OccasionalSaver saver(work, kProbes);
  while (probes.layers < calibration.config.layers) {
    for (const Sublayer::Kind kind : {Sublayer::Kind::kMixer, Sublayer::Kind::kFeedForward}) {
      advance(calibration, assignments, {probes.layers, kind}, sample, report, probes);
    }
    ++probes.layers;
    saver.save(probes.piece());
  }

  const std::vector<double> divergences = stream_divergences(calibration, probes.streams, std::ssize(sample.tokens));
  Checkpoint result;
  for (size_t probe = 0; probe < probes.matrices.size(); ++probe) {
    result.metadata.set(probes.matrices[probe], probes.factors[probe] * divergences[probe + 1]);
  }
  return result;
}

}  // namespace

Sensitivities measure_sensitivities(const Calibration& calibration, const std::vector<Assignment>& assignments) {
  if (!calibration.work.has(kResult)) calibration.work.write(kResult, measure(calibration, assignments));
  calibration.work.erase(kProbes);
  const Metadata saved = calibration.work.read(kResult).metadata;
  Sensitivities sensitivities;
  for (const auto& [name, value] : saved.entries()) sensitivities[name] = saved.get<double>(name);
  return sensitivities;
}

}  // namespace nibble
