#include "engine/evaluate_ratio.h"

#include <cmath>

#include "core/error.h"

namespace nibble {

Estimate divergence_ratio(const Scoring& first, const Scoring& second) {
  constexpr double kRounding = 1e-3;  // Between a stored reference and a live one, or those of two devices.
  for (const Scoring* scoring : {&first, &second}) {
    if (estimate_positive(scoring->window_divergences).value > 0) continue;
    throw InvalidInput("{} shows no divergence, so it has no ratio", scoring->name);
  }
  if (first.window_divergences.size() != second.window_divergences.size() ||
      std::abs(first.reference_perplexity / second.reference_perplexity - 1) > kRounding) {
    throw InvalidInput("{} and {} must come from the same windows and the same reference", first.name, second.name);
  }
  return estimate_ratio(first.window_divergences, second.window_divergences);
}

bool shows_difference(const Estimate& ratio) {
  return ratio.interval && (ratio.interval->front() > 1 || ratio.interval->back() < 1);
}

}  // namespace nibble
