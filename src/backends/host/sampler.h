#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/sampling.h"

namespace nibble::host {

// The rule of ops/sampling.h in time linear in the vocabulary, and in memory that is allocated once.
class Sampler {
 public:
  explicit Sampler(int tokens);

  static int64_t bytes(int64_t tokens) { return tokens * (2 * sizeof(float) + sizeof(int)); }

  // Chooses the token that follows `position`. `history` has the tokens at 0..position, if `sampling` penalises.
  // `mask` is empty for a free row.
  int32_t choose(const float* logits, const Sampling& sampling, int position, std::span<const int32_t> history,
                 std::span<const uint32_t> mask = {});

  Likelihoods score(const float* logits, int32_t chosen, int likeliest) const;

 private:
  // Both take the scores that reach `floor`, in order, and read only the chunks that hold some.
  template <typename Visit>
  void for_each_from(float floor, const Visit& visit) const;
  std::span<float> candidates_from(float floor);

  void penalise(const Sampling& sampling, std::span<const int32_t> history);
  float top_k_threshold(int k);
  float top_p_threshold(float p, float floor, float best);

  std::vector<float> scores_;  // Padded to whole chunks.
  std::vector<float> peaks_;   // The highest score of each chunk.
  std::vector<float> candidates_;
  std::vector<int> occurrences_;  // Zero between calls.
};

}  // namespace nibble::host
