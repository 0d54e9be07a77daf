// A model drafter has two parts. Within the target's own pass it turns every row into keys and values in caches of its
// own; those of rejected rows are overwritten like the target's, so it needs no commit. Its own pass then reads them.
#pragma once

#include <algorithm>
#include <memory>

#include "models/forward.h"
#include "models/recorder.h"

namespace nibble {

// What a drafter borrows.
struct Target {
  Recorder& recorder;
  Tensor stream;
  SharedWeight embedding;
  SharedWeight head;
  Tensor logits;
  int tokens = 0;

  Propose proposal(int candidates) const {
    return {.logits = logits, .tokens = tokens, .out = recorder.tensor(std::min(candidates, tokens), /*visible=*/true)};
  }
};

class Drafter {
 public:
  virtual ~Drafter() = default;

  // Called while the target's pass is recorded, whenever its stream has been through so many layers, from 0 to all.
  virtual void observe(int layers) = 0;
  virtual DraftPass record_pass() = 0;
};

// The arguments outlive the drafter. Both throw InvalidInput for one that the target cannot use.
std::unique_ptr<Drafter> make_mtp(const Target& target);
std::unique_ptr<Drafter> make_dflash(const Target& target, Program& program, const Checkpoint& checkpoint);

// Turns the stream after the last layer into the input of the MTP block's layer, given the tokens' embeddings.
void record_mtp_input(Recorder& model, Tensor embedded, Tensor stream);

}  // namespace nibble
