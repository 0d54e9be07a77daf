// How the token that follows position p is chosen from that row's logits:
//
//  1. A token that occurs at positions repetition_from..p has its logit divided by the repetition penalty if it is
//     positive, and multiplied otherwise. One that occurs n > 0 times at generated_from..p then loses
//     presence_penalty + n · frequency_penalty. If the row has a mask, the tokens outside it get −∞.
//  2. At temperature 0 the largest logit wins. Otherwise scores are logits over the temperature, and three thresholds
//     apply in turn, each keeping ties: the top_k-th largest score; the largest score at and above which lies top_p
//     of the remaining probability; and the best score plus log(min_p).
//  3. The largest sum of a kept score and its gumbel_noise wins.
//
// The lowest id wins a tie. Nothing carries over between rows, so speculation and batching cannot change a choice.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "core/random.h"

namespace nibble {

struct Sampling {
  float temperature = 0;
  int top_k = 0;  // 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  int repetition_from = 0;
  int generated_from = 0;
  uint64_t seed = 0;

  NIBBLE_HOST_DEVICE bool penalises() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
  NIBBLE_HOST_DEVICE float penalised(float logit, bool repeated, int generated) const {
    if (repeated) logit = logit > 0 ? logit / repetition_penalty : logit * repetition_penalty;
    return generated > 0 ? logit - (presence_penalty + static_cast<float>(generated) * frequency_penalty) : logit;
  }
};

struct ScoredToken {
  int32_t id = 0;
  float logprob = 0;  // Natural logarithm, by the model's own logits: before penalties, temperature and masks.
};

// What the model thought of an output row's choices.
struct Likelihoods {
  static constexpr int kMaxLikeliest = 20;

  ScoredToken chosen;
  ScoredToken likeliest[kMaxLikeliest];  // As many as were asked for, in falling order; the lowest id first in a tie.
};

NIBBLE_HOST_DEVICE inline float gumbel_noise(uint64_t seed, int position, int token) {
  return -logf(-logf(uniform(random_bits(random_bits(seed, position), token))));
}

// Spares most tokens the logarithms: −log(−log u) ≤ −log(1 − u), and a u whose bits begin with n ones is at most
// 1 − 2⁻⁽ⁿ⁺¹⁾. The extra half covers rounding.
NIBBLE_HOST_DEVICE inline float most_gumbel_noise(uint64_t seed, int position, int token) {
  const auto top = static_cast<uint32_t>(random_bits(random_bits(seed, position), token) >> 32);
#ifdef __CUDA_ARCH__
  const int ones = __clz(~top);
#else
  const int ones = std::countl_one(top);
#endif
  return (static_cast<float>(ones) + 1.5F) * std::numbers::ln2_v<float>;
}

}  // namespace nibble
