#include "quantize/recipe.h"

#include <algorithm>
#include <utility>

#include "core/config.h"
#include "core/error.h"
#include "core/strings.h"
#include "formats/encode.h"
#include "io/file.h"

namespace nibble {
namespace {

using enum Format;

constexpr const char* kOriginKey = "nibble.calibration.text";
constexpr const char* kTokensKey = "nibble.calibration.tokens";
constexpr const char* kDigestKey = "nibble.calibration.sha256";

// clang-format off
constexpr Recipe kRecipes[] = {
    // name       layers  gate_up head   embedding  gates  file type
    {"q3kxl",     kGqh4,  kGqh3,  kQ6K,  kQ3K,      kQ8_0},
    {"gqh4",      kGqh4,  kGqh4,  kQ6K,  kQ4K,      kQ8_0},
    {"gqh3",      kGqh3,  kGqh3,  kQ6K,  kQ3K,      kQ8_0},
    {"gqh2_h",    kGqh2H, kGqh2H, kQ6K,  kQ2K,      kQ8_0},
    {"gqh2_c",    kGqh2C, kGqh2C, kQ6K,  kQ2K,      kQ8_0},
    {"nvfp4",     kNvfp4, kNvfp4, kQ6K,  kQ4K,      kQ8_0, 39},
    {"nvfp4_fp8", kFp8,   kFp8,   kFp8,  kBf16,     kBf16, {}, true},
    {"q2_k",      kQ2K,   kQ2K,   kQ6K,  kQ2K,      kQ8_0, 10},
    {"q3_k",      kQ3K,   kQ3K,   kQ6K,  kQ3K,      kQ8_0, 11},
    {"q4_k",      kQ4K,   kQ4K,   kQ6K,  kQ4K,      kQ8_0, 14},
    {"q5_k",      kQ5K,   kQ5K,   kQ6K,  kQ5K,      kQ8_0, 16},
    {"q6_k",      kQ6K,   kQ6K,   kQ6K,  kQ6K,      kQ8_0, 18},
    {"iq4_xs",    kIq4Xs, kIq4Xs, kQ6K,  kIq4Xs,    kQ8_0, 30},
    {"iq4_nl",    kIq4Nl, kIq4Nl, kQ6K,  kIq4Nl,    kQ8_0, 25},
    {"q4_0",      kQ4_0,  kQ4_0,  kQ6K,  kQ4_0,     kQ8_0, 2},
    {"q4_1",      kQ4_1,  kQ4_1,  kQ6K,  kQ4_1,     kQ8_0, 3},
    {"q5_0",      kQ5_0,  kQ5_0,  kQ6K,  kQ5_0,     kQ8_0, 8},
    {"q5_1",      kQ5_1,  kQ5_1,  kQ6K,  kQ5_1,     kQ8_0, 9},
    {"mxfp4",     kMxfp4, kMxfp4, kQ6K,  kMxfp4,    kQ8_0, 38},
    {"iq2_xxs",   kIq2Xxs, kIq2Xxs, kQ6K, kQ2K,     kQ8_0, 19},
    {"iq2_xs",    kIq2Xs, kIq2Xs, kQ6K,  kQ2K,      kQ8_0, 20},
    {"iq2_s",     kIq2S,  kIq2S,  kQ6K,  kQ2K,      kQ8_0, 28},
    {"iq3_xxs",   kIq3Xxs, kIq3Xxs, kQ6K, kIq3Xxs,  kQ8_0, 23},
    {"iq3_s",     kIq3S,  kIq3S,  kQ6K,  kIq3S,     kQ8_0, 26},
    {"q8_0",      kQ8_0,  kQ8_0,  kQ8_0, kQ8_0,     kQ8_0, 7},
    {"fp8",       kFp8,   kFp8,   kFp8,  kBf16,     kBf16},
    {"bf16",      kBf16,  kBf16,  kBf16, kBf16,     kBf16, 32},
    {"f16",       kF16,   kF16,   kF16,  kF16,      kF16,  1},
    {"f32",       kF32,   kF32,   kF32,  kF32,      kF32,  0},
};
// clang-format on

Format layer_format(std::string_view name, const ModelConfig& config, const Recipe& recipe) {
  if (is_deltanet_gate(name)) return recipe.deltanet_gates;
  if (recipe.nvfp4_mix && name.starts_with("blk.")) {
    const int block = block_of(name);
    if (block >= config.layers) return kBf16;
    if (name.find(".ffn_") != std::string_view::npos && 8 * block < 7 * config.layers) return kNvfp4;
  }
  return name.ends_with("ffn_gate.weight") || name.ends_with("ffn_up.weight") ? recipe.gate_up : recipe.layers;
}

Format wanted_format(const TensorSpec& tensor, const ModelConfig& config, const Recipe& recipe) {
  switch (tensor.role) {
    case TensorSpec::Role::kEmbedding: return config.tied_head ? recipe.head : recipe.embedding;
    case TensorSpec::Role::kHead: return recipe.head;
    case TensorSpec::Role::kMatrix: return layer_format(tensor.name, config, recipe);
    default: return kF32;
  }
}

// The wanted format if it fits, and otherwise the smallest that fits and has at least as many bits.
Format fitting_format(Format wanted, int64_t cols) {
  for (const Format format : {wanted, kIq4Nl, kQ8_0}) {
    if (!is_smaller(format, wanted) && cols % info(format).block_weights == 0) return format;
  }
  return kF16;
}

}  // namespace

const Recipe& find_recipe(std::string_view name) {
  for (const Recipe& recipe : kRecipes) {
    if (lower_case(name) == recipe.name) return recipe;
  }
  throw InvalidInput("unknown type {:?}; choose one of {}", name.substr(0, 64), recipe_names());
}

std::string recipe_names() {
  std::string names;
  for (const Recipe& recipe : kRecipes) names.append(names.empty() ? "" : ", ").append(recipe.name);
  return names;
}

bool is_smaller(Format format, Format other) {
  constexpr int kCommonMultiple = 256;
  return info(format).bytes(kCommonMultiple) < info(other).bytes(kCommonMultiple);
}

int block_of(std::string_view name) { return std::stoi(std::string(name.substr(name.find('.') + 1))); }

bool is_deltanet_gate(std::string_view name) {
  return name.ends_with("ssm_alpha.weight") || name.ends_with("ssm_beta.weight");
}

const Assignment& assignment_of(std::string_view name, const std::vector<Assignment>& assignments) {
  return *std::ranges::find(
      assignments, name, [](const Assignment& assigned) -> auto& { return assigned.tensor.name; });
}

std::vector<Assignment> assign_formats(const ModelConfig& config, const Recipe& recipe) {
  std::vector<Assignment> assignments;
  for (TensorSpec& tensor : model_tensors(config)) {
    const Format wanted = wanted_format(tensor, config, recipe);
    const Format format = fitting_format(wanted, tensor.shape.back());
    assignments.push_back({std::move(tensor), wanted, format});
  }
  return assignments;
}

Weight encoded_on_load(const Weight& original, Format format) {
  if (original.format == format) return original;
  return {original.name, format, original.shape, [original, format] {
            const Matrix matrix = original.load();
            return naming(original.name, [&] { return encode(matrix, format); });
          }};
}

void record_recipe(const Recipe& recipe, Metadata& metadata) {
  metadata.set("general.quantization_version", uint32_t{2});
  metadata.set("nibble.type", std::string(recipe.name));
  metadata.set("nibble.version", std::string(NIBBLE_VERSION));
  for (const char* key : {"general.file_type", kOriginKey, kTokensKey, kDigestKey}) metadata.erase(key);
  if (recipe.file_type) metadata.set("general.file_type", *recipe.file_type);
}

void record_calibration(const Provenance& provenance, Metadata& metadata) {
  metadata.set(kOriginKey, provenance.origin);
  metadata.set(kTokensKey, provenance.tokens);
  metadata.set(kDigestKey, provenance.digest);
}

}  // namespace nibble
