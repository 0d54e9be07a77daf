#include "backends/host/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>

namespace nibble::host {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();
constexpr int kChunkTokens = 256;

// Divides a chunk of scores by the temperature, and returns the highest.
float temper(float* scores, float temperature) {
  constexpr int kLanes = 16;
  std::array<float, kLanes> peaks;
  peaks.fill(kLowest);
  for (int row = 0; row < kChunkTokens / kLanes; ++row, scores += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      const float score = scores[lane] / temperature;
      scores[lane] = score > kLowest ? score : kLowest;  // A NaN has no place in an order.
      peaks[lane] = scores[lane] > peaks[lane] ? scores[lane] : peaks[lane];
    }
  }
  return std::ranges::max(peaks);
}

}  // namespace

Sampler::Sampler(int tokens)
    : scores_(round_up(tokens, kChunkTokens), kLowest),
      peaks_(ceil_div(tokens, kChunkTokens)),
      candidates_(scores_.size()),
      occurrences_(tokens) {}

template <typename Visit>
void Sampler::for_each_from(float floor, const Visit& visit) const {
  for (int chunk = 0; chunk < std::ssize(peaks_); ++chunk) {
    if (peaks_[chunk] < floor) continue;
    for (int token = chunk * kChunkTokens; token < (chunk + 1) * kChunkTokens; ++token) {
      if (scores_[token] >= floor) visit(token);
    }
  }
}

std::span<float> Sampler::candidates_from(float floor) {
  size_t count = 0;
  for_each_from(floor, [&](int token) { candidates_[count++] = scores_[token]; });
  return std::span(candidates_).first(count);
}

int32_t Sampler::choose(const float* logits, const Sampling& sampling, int position, std::span<const int32_t> history,
                        std::span<const uint32_t> mask) {
  const int tokens = static_cast<int>(occurrences_.size());
  float* scores = scores_.data();
  std::copy_n(logits, tokens, scores);
  if (sampling.penalises()) penalise(sampling, history);
  for (int token = 0; !mask.empty() && token < tokens; ++token) {
    if (bits(mask[token / 32], token % 32, 1) == 0) scores[token] = kLowest;
  }

  const float temperature = sampling.temperature > 0 ? sampling.temperature : 1;
  for (size_t chunk = 0; chunk < peaks_.size(); ++chunk)
    peaks_[chunk] = temper(scores + chunk * kChunkTokens, temperature);
  const auto peak = std::ranges::max_element(peaks_);
  const float best = *peak;
  const float* first = scores + (peak - peaks_.begin()) * kChunkTokens;
  auto chosen = static_cast<int32_t>(std::find(first, first + kChunkTokens, best) - scores);
  if (sampling.temperature <= 0 || !std::isfinite(best)) return chosen;

  float floor = std::numeric_limits<float>::lowest();  // Masked tokens are never candidates.
  if (sampling.top_k > 0 && sampling.top_k < tokens) floor = std::max(floor, top_k_threshold(sampling.top_k));
  if (sampling.top_p < 1) floor = top_p_threshold(sampling.top_p, floor, best);
  if (sampling.min_p > 0) floor = std::max(floor, best + std::log(sampling.min_p));

  float winning = best + gumbel_noise(sampling.seed, position, chosen);
  for_each_from(floor, [&](int token) {
    if (scores[token] + most_gumbel_noise(sampling.seed, position, token) < winning) return;
    const float sum = scores[token] + gumbel_noise(sampling.seed, position, token);
    if (sum > winning || (sum == winning && token < chosen)) {
      winning = sum;
      chosen = token;
    }
  });
  return chosen;
}

Likelihoods Sampler::score(const float* logits, int32_t chosen, int likeliest) const {
  const auto scored = [&](int32_t id) { return ScoredToken{id, logits[id] > kLowest ? logits[id] : kLowest}; };
  const int tokens = static_cast<int>(occurrences_.size());
  Likelihoods result{scored(chosen)};
  const auto top = std::span(result.likeliest).first(std::max(likeliest, 1));
  std::ranges::fill(top, ScoredToken{0, kLowest});
  for (int32_t id = 0; id < tokens; ++id) {
    if (!(logits[id] > top.back().logprob)) continue;
    const auto place = std::ranges::upper_bound(top, logits[id], std::greater(), &ScoredToken::logprob);
    std::shift_right(place, top.end(), 1);
    *place = scored(id);
  }
  const float best = top.front().logprob;
  double mass = 0;
  for (int32_t id = 0; id < tokens; ++id) mass += std::exp(scored(id).logprob - best);
  const auto normalise = [&](ScoredToken& token) { token.logprob = token.logprob - best - std::log(mass); };
  normalise(result.chosen);
  std::ranges::for_each(top, normalise);
  return result;
}

void Sampler::penalise(const Sampling& sampling, std::span<const int32_t> history) {
  // Bit 0 says that the token is repeated, and the rest count how often it was generated.
  const auto known = [&](int32_t token) { return token < std::ssize(occurrences_); };
  for (int position = 0; position < std::ssize(history); ++position) {
    if (!known(history[position])) continue;
    if (position >= sampling.repetition_from) occurrences_[history[position]] |= 1;
    if (position >= sampling.generated_from) occurrences_[history[position]] += 2;
  }
  for (const int32_t token : history) {
    if (!known(token)) continue;
    scores_[token] = sampling.penalised(scores_[token], occurrences_[token] & 1, occurrences_[token] >> 1);
    occurrences_[token] = 0;
  }
}

float Sampler::top_k_threshold(int k) {
  const auto kth = [k](std::span<float> scores) {
    if (std::ssize(scores) < k) return kLowest;
    std::ranges::nth_element(scores, scores.begin() + k - 1, std::greater());
    return scores[k - 1];
  };
  // At least k scores reach the k-th highest peak, and seldom many more.
  std::ranges::copy(peaks_, candidates_.begin());
  return kth(candidates_from(kth(std::span(candidates_).first(peaks_.size()))));
}

float Sampler::top_p_threshold(float p, float floor, float best) {
  const auto mass = [&](auto begin, auto end) {
    double sum = 0;
    for (; begin != end; ++begin) sum += std::exp(*begin - best);
    return sum;
  };
  const std::span<float> candidates = candidates_from(floor);
  auto begin = candidates.begin();
  auto end = candidates.end();
  const double total = mass(begin, end);
  // Scores below this hold less than 1 − p of the mass between them, so the threshold is not among them.
  const double negligible = best + std::min(0.0, std::log((1 - p) * total / static_cast<double>(end - begin)) - 1);
  end = std::remove_if(begin, end, [&](float score) { return score < negligible; });

  // Halves the range that holds the threshold, without sorting it.
  for (double missing = p * total; end - begin > 1;) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, std::greater());
    if (const double upper = mass(begin, middle); upper >= missing) {
      end = middle;
    } else {
      missing -= upper;
      begin = middle;
    }
  }
  return *begin;
}

}  // namespace nibble::host
