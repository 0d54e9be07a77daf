#include "ops/backend.h"

#include <algorithm>

#include "core/error.h"

namespace nibble {

std::unique_ptr<Executor> Backend::load(const Program& program, const Limits& limits, const Progress& progress) const {
  const MemoryPlan needed = plan(program, limits);
  const DeviceInfo available = device();
  if (needed.total_bytes() > available.free_bytes) {
    throw OutOfMemory(
        "the model needs {} bytes ({} of weights, {} of cache and state, {} of workspace), but {} are available on {}; "
        "use a smaller context or a smaller quantisation",
        needed.total_bytes(), needed.weight_bytes, needed.cache_bytes + needed.state_bytes, needed.workspace_bytes,
        available.free_bytes, available.description);
  }
  return create(program, limits, progress);
}

std::vector<float> Executor::read(Tensor tensor, int rows) {
  std::vector<float> values(int64_t{rows} * tensor.cols);
  read_into(tensor, values);
  return values;
}

void check_batch(const Batch& batch, const Limits& limits) {
  const auto require = [](bool holds, std::string_view rule) {
    if (!holds) throw InvalidInput("invalid batch: {}", rule);
  };
  const bool decode = batch.kind == RowKind::kDecode;
  int rows = 0;
  int masked_rows = 0;
  for (const Span& span : batch.spans) {
    const SequenceState& sequence = *span.sequence;
    const auto shares_slot = [&](const Span& other) { return other.sequence->slot == sequence.slot; };
    const auto exists = [&](int32_t page) { return page >= 0 && page < limits.pages; };
    const int end = sequence.length + span.rows;
    require(sequence.slot >= 0 && sequence.slot < limits.slots, "no such slot");
    require(std::ranges::count_if(batch.spans, shares_slot) == 1, "two spans share a slot");
    require(span.rows > 0 && (!decode || span.rows <= limits.verify_rows), "a span is empty or too long");
    require(decode ? span.outputs == span.rows : span.outputs >= 0 && span.outputs <= span.rows, "wrong output rows");
    require(sequence.pending >= 0 && sequence.pending <= std::min(sequence.length, limits.verify_rows),
            "more rows are pending than were verified");
    require(end <= limits.context, "a sequence outgrows the context");
    require(std::ssize(sequence.pages) >= ceil_div(end, kPageTokens), "too few pages");
    require(std::ranges::all_of(sequence.pages, exists), "no such page");
    const int likeliest = span.likeliest.value_or(0);
    require(likeliest >= 0 && likeliest <= Likelihoods::kMaxLikeliest, "too many of the likeliest tokens");
    rows += span.rows;
    if (span.masks) masked_rows += span.outputs;
  }
  require(decode || !batch.drafts, "prompt rows cannot draft");
  require(rows > 0 && rows == batch.rows(), "the spans do not cover the tokens");
  require(rows <= (decode ? limits.decode_rows : limits.prompt_rows), "too many rows");
  require(std::ssize(batch.spans) <= limits.spans, "too many sequences");
  require(batch.outputs() <= limits.outputs, "too many output rows");
  require(masked_rows <= kMaxDecodeRows, "too many rows have masks");
}

}  // namespace nibble
