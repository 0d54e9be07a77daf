// Which of two models lies closer to one reference.
#pragma once

#include <string>
#include <vector>

#include "engine/evaluate_intervals.h"

namespace nibble {

// What a comparison needs of one model's Scores.
struct Scoring {
  std::string name;  // For messages.
  std::vector<double> window_divergences;
  double reference_perplexity = 0;  // Tells one text and reference from another.
};

// The first mean divergence over the second. Throws InvalidInput unless both are positive, and come from the same
// windows and the same reference.
Estimate divergence_ratio(const Scoring& first, const Scoring& second);

// Whether a ratio has an interval that leaves out 1.
bool shows_difference(const Estimate& ratio);

}  // namespace nibble
