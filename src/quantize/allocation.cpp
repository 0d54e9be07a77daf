#include "quantize/allocation.h"

#include <algorithm>
#include <cassert>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/error.h"

namespace nibble {
namespace {

using enum Format;

// Relative RMS, on Gaussian weights. Error feedback keeps their ratios to within a few percent.
// These are the formats that no mix of others beats; IQ4_NL and Q5_0 are for rows that are no multiple of 256.
constexpr std::pair<Format, double> kLadder[] = {{kIq2Xxs, 0.328}, {kIq2Xs, 0.285},  {kIq2S, 0.239}, {kGqh3, 0.147},
                                                 {kGqh4, 0.072},   {kIq4Nl, 0.0738}, {kQ5K, 0.0344}, {kQ5_0, 0.040},
                                                 {kQ6K, 0.0167},   {kQ8_0, 0.0048}};
constexpr double kMostBits = 8.5;

int64_t weights_in(const TensorSpec& tensor) {
  return std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies());
}

struct Totals {
  int64_t weights = 0;
  int64_t bytes = 0;

  explicit Totals(const std::vector<Assignment>& assignments) {
    for (const Assignment& assigned : assignments) {
      weights += weights_in(assigned.tensor);
      bytes += info(assigned.format).bytes(weights_in(assigned.tensor));
    }
  }
  int64_t spare_bytes(double bits) const {
    return static_cast<int64_t>(bits * static_cast<double>(weights) / 8) - bytes;
  }
};

std::vector<Assignment> smallest_with(const ModelConfig& config, Format embedding) {
  // An MTP block only drafts, so the divergence says nothing of it.
  std::vector<Assignment> assignments = assign_formats(config, {"", kGqh4, kGqh4, kQ6K, embedding, kQ8_0});
  for (Assignment& assigned : assignments) {
    if (is_allocated(assigned.tensor, config) && assigned.format == kGqh4) assigned.wanted = assigned.format = kIq2Xxs;
  }
  return assignments;
}

}  // namespace

double gaussian_error(Format format) {
  const auto* known = std::ranges::find(kLadder, format, &std::pair<Format, double>::first);
  assert(known != std::end(kLadder));
  return known->second * known->second;
}

bool is_allocated(const TensorSpec& tensor, const ModelConfig& config) {
  return tensor.role == TensorSpec::Role::kMatrix && block_of(tensor.name) < config.layers &&
         !is_deltanet_gate(tensor.name) && tensor.shape.back() % info(kIq4Nl).block_weights == 0;
}

std::vector<Assignment> smallest_formats(const ModelConfig& config, double bits) {
  constexpr std::pair<double, Format> kEmbeddings[] = {{5.5, kQ6K}, {4, kQ4K}, {3, kQ3K}, {0, kQ2K}};
  for (const auto& [from_bits, embedding] : kEmbeddings) {
    std::vector<Assignment> assignments = smallest_with(config, embedding);
    if (bits >= from_bits && bits <= kMostBits && Totals(assignments).spare_bytes(bits) >= 0) return assignments;
  }
  const Totals least(smallest_with(config, kQ2K));
  throw InvalidInput("cannot reach {} bits a weight; for this model the range is {:.2f} to {}", bits,
                     std::ceil(800.0 * static_cast<double>(least.bytes) / least.weights) / 100, kMostBits);
}

void allocate_bits(const Sensitivities& sensitivities, double bits, std::vector<Assignment>& assignments) {
  for (;;) {
    const int64_t spare = Totals(assignments).spare_bytes(bits);
    Assignment* chosen = nullptr;
    Format raised{};
    double best_reward = 0;
    for (Assignment& assigned : assignments) {
      const auto sensitivity = sensitivities.find(assigned.tensor.name);
      if (sensitivity == sensitivities.end()) continue;
      const int64_t weights = weights_in(assigned.tensor);
      for (const auto& [format, error] : kLadder) {
        const int64_t bytes = info(format).bytes(weights) - info(assigned.format).bytes(weights);
        if (bytes <= 0 || bytes > spare || assigned.tensor.shape.back() % info(format).block_weights != 0) continue;
        const double gain = sensitivity->second * (gaussian_error(assigned.format) - error * error);
        if (const double reward = gain / static_cast<double>(bytes); reward > best_reward) {
          best_reward = reward;
          chosen = &assigned;
          raised = format;
        }
      }
    }
    if (!chosen) return;
    chosen->wanted = chosen->format = raised;
  }
}

}  // namespace nibble
