#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backends/cuda/resources.h"

namespace nibble::cuda {

// One launch of the sampler's kernels.
struct SamplingJob {
  static constexpr int kMaxTokens = 512 * 1024;  // On Hopper, 128 KiB of scores to a block.
  static constexpr int kMaxRows = 32;            // More would only queue, and lengthen every launch's parameters.

  struct Row {
    Sampling sampling;
    const uint32_t* mask;  // Null for a free row.
    int position;
    int slot;
    int likeliest;  // Negative if no likelihoods are wanted.
    bool last;      // Of its span.
  };

  const float* logits;
  float* scores;  // Scratch of the logits' shape, for the portable kernels.
  int stride;
  int tokens;
  const int32_t* page_tables;
  int pages_per_slot;
  const int32_t* page_tokens;
  int32_t* sampled_tokens;
  int32_t* chosen;
  Likelihoods* likelihoods;
  Row rows[kMaxRows];
};

template <KernelSet kSet>
void launch_sampling(const SamplingJob& job, int rows, cudaStream_t stream);

// The Sample operator.
class Sampler {
 public:
  // Mapped host memory that belongs to one pass.
  struct Mailbox {
    int32_t* chosen;  // These two have room for every output row.
    Likelihoods* likelihoods;
    uint32_t* masks;  // [kMaxDecodeRows][mask_words()]
  };

  // Throws InvalidInput for a vocabulary that is too large.
  Sampler(const Sample& op, const Resources& resources, Arena& arena);

  int mask_words() const { return mask_words_; }

  // Enqueues a choice for each output row of the batch, whose logits are rows of `stride` floats, a multiple of 128.
  // Each span's last token also goes to its slot's sampled_tokens.
  void run(const Batch& batch, const BatchView& view, const float* logits, int stride, const Mailbox& mailbox,
           cudaStream_t stream) const;

 private:
  Card card_;
  int tokens_;
  int mask_words_;
  float* scores_ = nullptr;
};

}  // namespace nibble::cuda
