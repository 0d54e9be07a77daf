// Perplexity, and the distance between two models' predictions.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "engine/evaluate_intervals.h"

namespace nibble {

// The defaults are those of llama-perplexity.
struct WindowOptions {
  int size = 512;
  std::optional<int> score_from;  // By default half the size.
  int most = 0;                   // 0 takes all.
  std::optional<int32_t> bos;     // Replaces each window's first token.
};

// A text in pieces that each start from an empty context.
struct ScoredText {
  int size = 0;
  int score_from = 0;  // The first position whose prediction counts.
  std::vector<int32_t> tokens;

  int count() const { return static_cast<int>(tokens.size() / size); }
  int rows_each() const { return size - 1 - score_from; }  // The last token is only a target.
  int64_t rows() const { return int64_t{count()} * rows_each(); }
  std::span<const int32_t> operator[](int64_t index) const { return std::span(tokens).subspan(index * size, size); }
};

// Drops what does not fill a window. Throws InvalidInput if nothing is left to score.
ScoredText cut_for_scoring(std::vector<int32_t> text, const WindowOptions& options);

// Runs the next chunk of a prompt, of which the sequence holds a part, and returns the logits after each of the chunk's
// positions from `first` on. More than one row needs Capacity::scores_prompts.
std::vector<float> predict_chunk(Engine& engine, Sequence& sequence, std::span<const int32_t> prompt, int first);

// The logits after each scored position of some windows, in order.
class Predictions {
 public:
  virtual ~Predictions() = default;

  virtual int vocabulary() const = 0;
  // Fills `rows` with the next ones, `vocabulary()` to a row.
  virtual void next(std::span<float> rows) = 0;
};

// The engine needs Capacity::scores_prompts and a context of a window. It and the windows must outlive the result.
// `kind` is that of the scored rows; decode rows go through one at a time.
std::unique_ptr<Predictions> predict(Engine& engine, const ScoredText& windows, RowKind kind = RowKind::kPrompt);

struct Scores {
  int64_t tokens = 0;  // Predictions scored.
  Estimate perplexity;

  // With a reference. Divergences are KL(reference ‖ model), in nats.
  Estimate reference_perplexity;
  Estimate perplexity_ratio;  // Model over reference. Paired, so far tighter than either.
  Estimate mean_divergence;
  Estimate top1_agreement;
  double divergence_99 = 0;  // The 99th percentile.
  double max_divergence = 0;
  std::vector<double> window_divergences;  // The mean of each.
};

// `reference` may be null. `on_logits` sees the model's rows in order, and may be empty.
Scores evaluate(const ScoredText& windows, Predictions& model, Predictions* reference,
                const std::function<void(std::span<const float>)>& on_logits = {}, const Progress& progress = {});

}  // namespace nibble
