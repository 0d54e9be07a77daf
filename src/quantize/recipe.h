// Which format each tensor of a model gets. `quantize` and `synth` share these rules.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/checkpoint.h"
#include "models/config.h"

namespace nibble {

// What `--type` names. Vectors and convolutions are F32 in all.
struct Recipe {
  std::string_view name;
  Format layers;  // The matrices that no other field covers.
  Format gate_up;
  Format head;  // Also an embedding that serves as the head.
  Format embedding;
  Format deltanet_gates;              // ssm_alpha and ssm_beta, which are tiny and set how fast the state decays.
  std::optional<uint32_t> file_type;  // llama.cpp's `general.file_type`, where it has one.
  bool nvfp4_mix = false;  // The feed-forward matrices of the first 7/8 of the layers are NVFP4, and MTP blocks BF16.
};

// Takes any letter case. Throws InvalidInput, listing the names.
const Recipe& find_recipe(std::string_view name);
std::string recipe_names();

struct Assignment {
  TensorSpec tensor;
  Format wanted;
  Format format;  // A stock type with shorter blocks, if the rows are no whole number of the wanted format's blocks.
  float super_weight = 0;  // If a super weight is why `format` differs: its size over its column's mean magnitude.
};

// Whether `format` takes fewer bits a weight than `other`.
bool is_smaller(Format format, Format other);

// By a tensor's name, which for the first must be that of a block's.
int block_of(std::string_view name);
bool is_deltanet_gate(std::string_view name);
const Assignment& assignment_of(std::string_view name, const std::vector<Assignment>& assignments);

// One for each of `model_tensors(config)`.
std::vector<Assignment> assign_formats(const ModelConfig& config, const Recipe& recipe);

// The same tensor, rounded plainly each time it loads, unless it has that format already.
Weight encoded_on_load(const Weight& original, Format format);

// The text that a calibration ran.
struct Provenance {
  std::string origin;  // "given" or "generated".
  int64_t tokens = 0;
  std::string digest;  // SHA-256 of their ids as little-endian int32.
};

// A model that is yet to be written: each tensor is computed when it is loaded.
struct PlannedModel {
  Checkpoint checkpoint;
  std::vector<Assignment> assignments;
  // After a calibration. The second removes its files from the work folder, once the model is written.
  std::optional<Provenance> calibration;
  std::function<void()> clear_work;
};

// Sets the keys that say how a file's tensors are stored.
void record_recipe(const Recipe& recipe, Metadata& metadata);
void record_calibration(const Provenance& provenance, Metadata& metadata);

}  // namespace nibble
