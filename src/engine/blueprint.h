#pragma once

#include <memory>

#include "engine/limits.h"
#include "engine/widths.h"
#include "models/forward.h"

namespace nibble {

struct DraftOptions {
  std::optional<DraftKind> kind = DraftKind::kNone;  // Empty takes what the model offers: MTP, or else n-grams.
  std::shared_ptr<const Checkpoint> drafter;         // For DraftKind::kDFlash.
  // From 2 to kMaxBlockSize. At 0, DFlash drafts the block that it was trained for, and the others up to the largest.
  int block_size = 0;
  bool fixed = false;  // As in DraftShape.
};

// All that an engine decides before it reads a matrix.
struct Blueprint {
  ForwardPass forward;
  DraftShape draft;
  Limits limits;
};

// Throws InvalidInput unless it suits DraftOptions::block_size.
void check_block_size(int size);

// The capacity's `verify_rows` grow to the block size. Sampling chooses among the first `tokens` ids.
Blueprint draw_blueprint(const Backend& backend, const Checkpoint& checkpoint, const ModelConfig& config, int tokens,
                         Capacity capacity, const DraftOptions& options);

}  // namespace nibble
