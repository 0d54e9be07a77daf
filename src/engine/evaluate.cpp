#include "engine/evaluate.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/parallel.h"
#include "engine/generate.h"

namespace nibble {
namespace {

constexpr int kBlockRows = 64;  // Scored at once: enough for every core, and 64 MB of a vocabulary of 250,000.

class EnginePredictions : public Predictions {
 public:
  EnginePredictions(Engine& engine, const ScoredText& windows, RowKind kind)
      : engine_(engine), windows_(windows), kind_(kind) {
    engine.check_tokens(windows.tokens);
  }

  int vocabulary() const override { return engine_.vocabulary(); }

  void next(std::span<float> rows) override {
    while (!rows.empty()) {
      while (unread_.empty()) run_pass();
      const size_t count = std::min(rows.size(), unread_.size());
      std::ranges::copy(unread_.first(count), rows.begin());
      rows = rows.subspan(count);
      unread_ = unread_.subspan(count);
    }
  }

 private:
  void run_pass() {
    if (!sequence_ || sequence_->length() == std::ssize(window_)) {
      window_ = windows_[started_++].first(windows_.size - 1);
      sequence_.reset();
      sequence_.emplace(engine_.start());
    }
    logits_ = std::vector<float>();  // So that two passes' logits are never held at once.
    logits_ = kind_ == RowKind::kPrompt ? predict_chunk(engine_, *sequence_, window_, windows_.score_from)
                                        : decode(*sequence_);
    unread_ = logits_;
  }

  std::vector<float> decode(Sequence& sequence) {
    if (sequence.length() == 0) prefill(engine_, sequence, window_.first(windows_.score_from));
    const auto token = window_.subspan(sequence.length(), 1);
    engine_.submit_decode(sequence, token);
    sequence.keep(token);
    engine_.drain();
    return engine_.logits(1);
  }

  Engine& engine_;
  const ScoredText& windows_;
  RowKind kind_;
  int started_ = 0;
  std::span<const int32_t> window_;
  std::optional<Sequence> sequence_;
  std::vector<float> logits_;
  std::span<const float> unread_;
};

// One row of logits as probabilities.
class Prediction {
 public:
  explicit Prediction(std::span<const float> logits)
      : logits_(logits), best_(std::ranges::max_element(logits) - logits.begin()) {
    double total = 0;
    for (const double logit : logits) total += std::exp(logit - logits[best_]);
    normaliser_ = logits[best_] + std::log(total);
    if (!std::isfinite(normaliser_)) throw InvalidInput("the model's logits are not finite; its weights are damaged");
  }

  int64_t best() const { return best_; }
  double log_probability(int64_t token) const { return logits_[token] - normaliser_; }

  double divergence_from(const Prediction& truth) const {
    double sum = 0;
    for (int64_t token = 0; token < std::ssize(logits_); ++token) {
      sum += std::exp(truth.log_probability(token)) * (truth.log_probability(token) - log_probability(token));
    }
    return sum;
  }

 private:
  std::span<const float> logits_;
  int64_t best_;
  double normaliser_;
};

struct RowScore {
  double surprise = 0;
  double reference_surprise = 0;
  double divergence = 0;
  bool agrees = false;
};

// `reference` is empty, or shaped as `logits`: a row for each target.
void score_rows(std::span<const float> logits, std::span<const float> reference, std::span<const int32_t> targets,
                std::span<RowScore> scores) {
  const size_t vocabulary = logits.size() / targets.size();
  parallel_for(std::ssize(targets), 1, [&](int64_t row, int64_t /*end*/) {
    RowScore& score = scores[row];
    const Prediction predicted(logits.subspan(row * vocabulary, vocabulary));
    score.surprise = -predicted.log_probability(targets[row]);
    if (reference.empty()) return;
    const Prediction truth(reference.subspan(row * vocabulary, vocabulary));
    score.reference_surprise = -truth.log_probability(targets[row]);
    score.divergence = predicted.divergence_from(truth);
    score.agrees = predicted.best() == truth.best();
  });
}

// Each window's means, and each row's divergence.
class Tally {
 public:
  void add_window(std::span<const RowScore> rows) {
    const auto mean = [&](auto field) {
      const auto add = [&](double sum, const RowScore& row) { return sum + row.*field; };
      return std::accumulate(rows.begin(), rows.end(), 0.0, add) / static_cast<double>(rows.size());
    };
    surprises_.push_back(mean(&RowScore::surprise));
    reference_surprises_.push_back(mean(&RowScore::reference_surprise));
    added_surprises_.push_back(surprises_.back() - reference_surprises_.back());
    divergences_.push_back(mean(&RowScore::divergence));
    agreements_.push_back(mean(&RowScore::agrees));
    for (const RowScore& row : rows) row_divergences_.push_back(static_cast<float>(row.divergence));
  }

  Scores summarise() {
    const int64_t rows = std::ssize(row_divergences_);
    std::ranges::sort(row_divergences_);
    return {.tokens = rows,
            .perplexity = estimate_exponential(surprises_),
            .reference_perplexity = estimate_exponential(reference_surprises_),
            .perplexity_ratio = estimate_exponential(added_surprises_),
            .mean_divergence = estimate_positive(divergences_),
            .top1_agreement = estimate_share(agreements_, rows),
            .divergence_99 = row_divergences_[rows * 99 / 100],
            .max_divergence = row_divergences_.back(),
            .window_divergences = divergences_};
  }

 private:
  std::vector<double> surprises_;
  std::vector<double> reference_surprises_;
  std::vector<double> added_surprises_;
  std::vector<double> divergences_;
  std::vector<double> agreements_;
  std::vector<float> row_divergences_;
};

}  // namespace

ScoredText cut_for_scoring(std::vector<int32_t> text, const WindowOptions& options) {
  ScoredText windows{options.size, options.score_from.value_or(options.size / 2), std::move(text)};
  if (windows.score_from < 0 || windows.score_from > int64_t{windows.size} - 2) {
    throw InvalidInput("a window of {} tokens has nothing to score from position {}", windows.size, windows.score_from);
  }
  if (windows.count() == 0) {
    throw InvalidInput("the text has {} tokens, less than one window of {}; use a smaller window",
                       windows.tokens.size(), windows.size);
  }
  const size_t count = options.most > 0 ? std::min(options.most, windows.count()) : windows.count();
  windows.tokens.resize(count * windows.size);
  for (size_t index = 0; options.bos && index < count; ++index) windows.tokens[index * windows.size] = *options.bos;
  return windows;
}

std::vector<float> predict_chunk(Engine& engine, Sequence& sequence, std::span<const int32_t> prompt, int first) {
  const int begin = sequence.length();
  const int end = engine.chunk_end(begin, static_cast<int>(prompt.size()));
  const int outputs = end - std::clamp(first, begin, end);
  engine.drain();
  engine.submit_prompt(sequence, prompt.subspan(begin, end - begin), outputs);
  engine.drain();
  return outputs > 0 ? engine.logits(outputs) : std::vector<float>();
}

std::unique_ptr<Predictions> predict(Engine& engine, const ScoredText& windows, RowKind kind) {
  return std::make_unique<EnginePredictions>(engine, windows, kind);
}

Scores evaluate(const ScoredText& windows, Predictions& model, Predictions* reference,
                const std::function<void(std::span<const float>)>& on_logits, const Progress& progress) {
  if (reference && reference->vocabulary() != model.vocabulary()) {
    throw InvalidInput("the model has {} tokens and the reference {}; they must share a vocabulary", model.vocabulary(),
                       reference->vocabulary());
  }
  Tally tally;
  std::vector<RowScore> scores(windows.rows_each());
  std::vector<float> logits;
  std::vector<float> truth;
  for (int index = 0; index < windows.count(); ++index) {
    if (progress) progress("scoring", index, windows.count());
    for (int first = 0; first < windows.rows_each(); first += kBlockRows) {
      const size_t rows = std::min(kBlockRows, windows.rows_each() - first);
      logits.resize(rows * model.vocabulary());
      model.next(logits);
      truth.resize(reference ? logits.size() : 0);
      if (reference) reference->next(truth);
      score_rows(logits, truth, windows[index].subspan(windows.score_from + 1 + first, rows),
                 std::span(scores).subspan(first));
      if (on_logits) on_logits(logits);
    }
    tally.add_window(scores);
  }
  if (progress) progress("scoring", windows.count(), windows.count());
  return tally.summarise();
}

}  // namespace nibble
