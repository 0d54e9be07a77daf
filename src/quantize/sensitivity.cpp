// Each matrix in turn is quantised alone, and the change that this makes to its layer's output is followed to the
// logits. The changed copies of a short sample, the probes, travel through the later layers together, so that the model
// is still read only once.
#include "quantize/sensitivity.h"

#include <algorithm>
#include <cmath>

#include "quantize/block_runner.h"
#include "quantize/divergence.h"
#include "quantize/shared_input.h"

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

  static Probes read(const Checkpoint& saved) {
    return {static_cast<int>(saved.metadata.get<int64_t>("layers")),
            saved.metadata.get<std::vector<std::string>>("matrices"),
            saved.metadata.get<std::vector<double>>("factors"), decode(saved.tensors.at(0).load())};
  }
  Checkpoint piece() const {
    Checkpoint saved{.tensors = {borrowed("streams", streams)}};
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
Checkpoint with_quantised(const Checkpoint& source, const SharedInput& input, const std::string& name, Format format) {
  std::vector<float> inverses = input.fold().scales;
  for (float& scale : inverses) scale = 1 / scale;
  Checkpoint changed{.tensors = source.tensors};
  Weight& weight = *std::ranges::find(changed.tensors, name, &Weight::name);
  weight = resident(name, rescaled(input.encode(weight, format), inverses));
  return changed;
}

void advance(const Calibration& calibration, const std::vector<Assignment>& assignments, int window, size_t values,
             const std::function<void()>& report, Probes& probes) {
  const int layer = probes.layers++;
  const std::vector<float> before(probes.streams.begin(), probes.streams.begin() + values);
  BlockRunner(calibration.backend, calibration.config, runnable_block(calibration, layer), layer, window)
      .run_all(probes.streams);
  const auto exact_output = [&](const Checkpoint& weights) {
    std::vector<float> stream = before;
    BlockRunner(calibration.exact_backend, calibration.config, weights, layer, window).run_all(stream);
    return stream;
  };

  const std::vector<float> unchanged = exact_output(calibration.source);
  for (const Moments& moments : read_moments(calibration, layer)) {
    std::optional<SharedInput> input;
    for (const std::string& name : moments.matrices) {
      const Assignment& assigned = assignment_of(name, assignments);
      if (!is_allocated(assigned.tensor, calibration.config)) continue;
      if (!input) input.emplace(calibration, moments);
      const Format format = has_grid(assigned.format) ? Format::kGqh3 : assigned.format;
      const std::vector<float> changed = exact_output(with_quantised(calibration.source, *input, name, format));
      const double size = relative_change(changed, unchanged, calibration.config.hidden) / (kProbeSize * kProbeSize);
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
  Probes probes = work.has(kProbes) ? Probes::read(work.read(kProbes))
                                    : Probes{.streams = embed(*calibration.source.find(kEmbedding), sample.tokens)};
  const int64_t total = std::ranges::count_if(
      assignments, [&](const Assignment& assigned) { return is_allocated(assigned.tensor, calibration.config); });
  probes.streams.reserve((total + 1) * values);
  const int64_t first = std::ssize(probes.matrices);
  const auto report = [&] {
    calibration.progress("Measuring sensitivities", std::ssize(probes.matrices) - first, total - first);
  };
  while (probes.layers < calibration.config.layers) {
    advance(calibration, assignments, sample.length, values, report, probes);
    work.write(kProbes, probes.piece());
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
