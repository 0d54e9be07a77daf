#include "engine/blueprint.h"

#include <algorithm>
#include <span>

#include "core/error.h"

namespace nibble {
namespace {

double streamed_bytes(std::span<const Op> ops) {
  int64_t bytes = 0;
  for (const Op& op : ops) {
    if (!std::holds_alternative<Linear>(op)) continue;
    for (const SharedWeight& weight : weights_of(op)) bytes += weight->bytes();
  }
  return static_cast<double>(bytes);
}

DraftShape shape_of(DraftKind kind, const DraftOptions& options, const ForwardPass& forward) {
  if (kind == DraftKind::kNone) return {};
  const int block_size = options.block_size > 0 ? options.block_size : kMaxBlockSize;
  DraftShape shape{.kind = kind, .block_size = block_size, .fixed = options.fixed};
  if (kind == DraftKind::kNgram) return shape;

  const bool as_trained = kind == DraftKind::kDFlash && options.block_size == 0;
  shape.model_drafts = (as_trained ? std::min(forward.draft.trained_block_size, block_size) : block_size) - 1;
  shape.mask_token = forward.draft.mask_token;
  const std::span ops(forward.program.ops);
  const int model_ops = forward.program.model_ops();
  shape.pass_share = streamed_bytes(ops.subspan(model_ops)) / streamed_bytes(ops.first(model_ops));
  return shape;
}

}  // namespace

void check_block_size(int size) {
  if (size != 0 && (size < 2 || size > kMaxBlockSize)) {
    throw InvalidInput("the draft block size is {}, but must be from 2 to {}", size, kMaxBlockSize);
  }
}

Blueprint draw_blueprint(const Backend& backend, const Checkpoint& checkpoint, const ModelConfig& config, int tokens,
                         Capacity capacity, const DraftOptions& options) {
  check_block_size(options.block_size);
  const DraftKind kind = options.kind.value_or(config.mtp_layers > 0 ? DraftKind::kMtp : DraftKind::kNgram);
  Blueprint blueprint{record_forward(checkpoint, config, tokens, kind, options.drafter.get())};
  blueprint.draft = shape_of(kind, options, blueprint.forward);
  if (kind != DraftKind::kNone) capacity.verify_rows = std::max(capacity.verify_rows, blueprint.draft.block_size);
  blueprint.limits = choose_limits(backend, blueprint.forward.program, config.context, capacity);
  return blueprint;
}

}  // namespace nibble
