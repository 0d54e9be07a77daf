// What the steps of a calibrated quantisation share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "models/config.h"
#include "ops/backend.h"
#include "quantize/work_folder.h"

namespace nibble {

// Runs of tokens of one length, each of which starts from an empty context.
struct Windows {
  int length = 0;
  std::vector<int32_t> tokens;

  int count() const { return static_cast<int>(tokens.size() / length); }
};

struct Calibration {
  const Checkpoint& source;
  const ModelConfig& config;
  const Backend& backend;
  const Backend& exact_backend;  // With 16-bit activations.
  Windows text;
  WorkFolder work;
  Progress progress;  // Never empty.

  // The layers, and the MTP block that drafting uses.
  int blocks() const { return config.layers + (config.mtp_layers > 0 ? 1 : 0); }
};

inline bool is_gpu(const Backend& backend) { return backend.device().backend == "cuda"; }

// One that is known to be there.
inline Weight& tensor_in(Checkpoint& weights, std::string_view name) {
  return *std::ranges::find(weights.tensors, name, &Weight::name);
}

constexpr const char* kEmbedding = "token_embd.weight";

inline const char* head_name(const ModelConfig& config) { return config.tied_head ? kEmbedding : "output.weight"; }

}  // namespace nibble
