// Speculative decoding. A draft is accepted if it is the very token that the model samples there, so the tokens are
// those of plain decoding whatever is drafted.
//
//   Round round(engine, decodings);  // Chooses the widths and starts the drafter.
//   round.reveal();                  // Only if the host needs the drafts before their verification.
//   round.verify();
//   round.finish();
//   decoding.keep(count);            // For each, with a count from 1 to emitted.size().
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "core/stopwatch.h"
#include "engine/engine.h"
#include "engine/ngrams.h"

namespace nibble {

// Of the rounds that verified a draft.
struct DraftStatistics {
  int rounds = 0;
  std::vector<int> drafted;  // By position in the block.
  std::vector<int> accepted;

  void add(int verified_drafts, int accepted_drafts);
  int drafted_tokens() const;
  int accepted_tokens() const;
};

// One answer in the making, from round to round. What a drafter knows of the text is in the sequence's slot and pages;
// this holds only an index and estimates, so a new one can take over any sequence. Between rounds `tokens` is the
// anchor alone: the last token chosen, which the sequence does not hold yet.
class Decoding : public DecodeSpan {
 public:
  Decoding(Sequence& text, const Sampling& rule, int32_t anchor) : DecodeSpan{&text, {anchor}, rule} {}

  int most_rows = kMaxBlockSize;  // A round emits no more tokens, and needs pages for no more positions.
  std::vector<int32_t> emitted;   // By the latest round: the accepted drafts, and one token more.
  DraftStatistics statistics;

  // Takes the first `count` emitted tokens, of which the last becomes the anchor. The others leave no trace.
  void keep(int count);

 private:
  friend class Round;

  Prospect prospect(int most_drafts, bool copies, double usual_model_rate);
  void learn(WidthPolicy& policy);

  NgramIndex index_;
  NgramIndex::Match copied_;
  std::vector<int32_t> proposed_;   // By the model; possibly more than are verified.
  std::array<Rate, 5> copy_rates_;  // By the length of the match, in octaves.
  Rate model_rate_;
};

// One round over several sequences. It collects from the engine, so passes submitted before it must be collected before
// `reveal` or `finish`. Without a drafter it is a plain step.
class Round {
 public:
  // There are at most Limits::decode_rows decodings, each with room in the context for one more position. Appends the
  // drafts to their `tokens`, as kDraftedToken where only the device knows them. `fixed` is as in DraftShape.
  Round(Engine& engine, std::span<Decoding* const> decodings, bool fixed = false);

  // Waits for the drafts and puts them in `tokens`. Until `verify` the caller may then replace or drop any of them.
  void reveal();
  // Submits one decode batch with the `tokens` of all.
  void verify();
  // Waits for it, reveals the drafts and fills in `emitted`.
  void finish();

 private:
  // Decodings that share a pass of the drafter, each with the drafts that it gets from it.
  using Drafting = std::vector<std::pair<Decoding*, int>>;

  void draft_block(const Drafting& wanted);
  void draft_stepwise(Drafting wanted);

  Engine& engine_;
  std::vector<Decoding*> decodings_;
  Stopwatch stopwatch_;
  Widths widths_;
  std::vector<Drafting> in_flight_;
};

}  // namespace nibble
