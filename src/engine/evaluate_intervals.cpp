#include "engine/evaluate_intervals.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace nibble {
namespace {

// The 97.5% points of Student's t, from one degree of freedom. More batches would narrow an interval by 6% at most,
// and each would be less independent of the next.
constexpr std::array kStudent = {12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228,
                                 2.201,  2.179, 2.160, 2.145, 2.131, 2.120, 2.110, 2.101, 2.093};

struct BatchMean {
  double value = 0;
  double error = 0;    // The standard error.
  double student = 0;  // 0 if there is only one batch.
};

BatchMean batch_mean(std::span<const double> windows) {
  const size_t count = windows.size();
  const double mean = std::accumulate(windows.begin(), windows.end(), 0.0) / static_cast<double>(count);
  const size_t batches = std::min(count, kStudent.size() + 1);
  if (batches < 2) return {mean};
  double squares = 0;
  for (size_t batch = 0; batch < batches; ++batch) {
    double excess = 0;
    for (size_t at = batch * count / batches; at < (batch + 1) * count / batches; ++at) excess += windows[at] - mean;
    squares += excess * excess;
  }
  const double correction = static_cast<double>(batches) / static_cast<double>(batches - 1);
  return {mean, std::sqrt(squares * correction) / static_cast<double>(count), kStudent[batches - 2]};
}

Estimate within_factor(double value, double log_factor) {
  return {value, {{value * std::exp(-log_factor), value * std::exp(log_factor)}}};
}

}  // namespace

Estimate estimate_exponential(std::span<const double> windows) {
  const auto [mean, error, student] = batch_mean(windows);
  return student > 0 ? within_factor(std::exp(mean), student * error) : Estimate{std::exp(mean)};
}

Estimate estimate_positive(std::span<const double> windows) {
  const auto [mean, error, student] = batch_mean(windows);
  return student > 0 ? within_factor(mean, mean > 0 ? student * error / mean : 0) : Estimate{mean};
}

// To first order, the logarithm of the ratio is the mean of these terms.
Estimate estimate_ratio(std::span<const double> numerators, std::span<const double> denominators) {
  const double above = batch_mean(numerators).value;
  const double below = batch_mean(denominators).value;
  std::vector<double> terms(numerators.size());
  std::ranges::transform(numerators, denominators, terms.begin(), [&](double numerator, double denominator) {
    return std::log(above / below) + numerator / above - denominator / below;
  });
  return estimate_exponential(terms);
}

// Wilson's interval, for as many independent trials as would give the same standard error.
Estimate estimate_share(std::span<const double> windows, int64_t trials) {
  const auto [share, error, student] = batch_mean(windows);
  if (student == 0) return {share};
  auto independent = static_cast<double>(trials);
  if (error > 0) independent = std::min(independent, share * (1 - share) / (error * error));
  const double pull = student * student / independent;
  const double centre = (share + pull / 2) / (1 + pull);
  const double reach = std::sqrt(pull * share * (1 - share) + pull * pull / 4) / (1 + pull);
  return {share, {{std::max(centre - reach, 0.0), std::min(centre + reach, 1.0)}}};
}

}  // namespace nibble
