#include "backends/cuda/sampler.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/kernel_sets.h"
#include "core/error.h"

namespace nibble::cuda {

Sampler::Sampler(const Sample& op, const Resources& resources, Arena& arena)
    : card_(resources.card), tokens_(op.tokens), mask_words_(ceil_div(op.logits.cols, 32)) {
  if (tokens_ > SamplingJob::kMaxTokens) {
    throw InvalidInput("a vocabulary of {} tokens is more than the {} that the GPU samples from; use --device cpu",
                       tokens_, SamplingJob::kMaxTokens);
  }
  if (card_.kernels() == KernelSet::kHopper) return;
  const int64_t rows = std::min(resources.limits.outputs, SamplingJob::kMaxRows);
  scores_ = arena.take<float>(rows * resources.tensor(op.logits).stride);
}

void Sampler::run(const Batch& batch, const BatchView& view, const float* logits, int stride, const Mailbox& mailbox,
                  cudaStream_t stream) const {
  SamplingJob job{.logits = logits,
                  .scores = scores_,
                  .stride = stride,
                  .tokens = tokens_,
                  .page_tables = view.page_tables,
                  .pages_per_slot = view.pages_per_slot,
                  .page_tokens = view.page_tokens,
                  .sampled_tokens = view.sampled_tokens,
                  .chosen = mailbox.chosen,
                  .likelihoods = mailbox.likelihoods};
  uint32_t* next_mask = mailbox.masks;
  int rows = 0, remaining = batch.outputs();
  for (int index = 0; index < view.span_count; ++index) {
    const Span& span = batch.spans[index];
    for (int output = 0; output < span.outputs; ++output) {
      const bool masked = span.masks && span.masks->fill(output, {next_mask, static_cast<size_t>(mask_words_)});
      job.rows[rows++] = {.sampling = span.sampling,
                          .mask = masked ? std::exchange(next_mask, next_mask + mask_words_) : nullptr,
                          .position = view.spans[index].position + span.rows - span.outputs + output,
                          .slot = view.spans[index].slot,
                          .likeliest = span.likeliest.value_or(-1),
                          .last = output == span.outputs - 1};
      if (--remaining > 0 && rows < SamplingJob::kMaxRows) continue;
      visit_kernels(card_, [&]<KernelSet kSet>() { launch_sampling<kSet>(job, rows, stream); });
      job.logits += int64_t{rows} * stride;
      job.chosen += rows;
      job.likelihoods += rows;
      rows = 0;
    }
  }
}

}  // namespace nibble::cuda
