#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace nibble {

// How a tensor's weights are stored. formats/blocks.h has the layout of each.
enum class Format : uint8_t {
  kF32,
  kF16,
  kBf16,
  kFp8,
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ8_0,
  kQ2K,
  kQ3K,
  kQ4K,
  kQ5K,
  kQ6K,
  kIq2Xxs,
  kIq2Xs,
  kIq2S,
  kIq3Xxs,
  kIq3S,
  kIq4Nl,
  kIq4Xs,
  kMxfp4,
  kNvfp4,
  kGqh4,
  kGqh3,
  kGqh2H,
  kGqh2C,
};

struct FormatInfo {
  Format format;
  std::string_view name;  // In lower case, as on the command line.
  uint32_t gguf_id;
  int block_weights;  // A row is a whole number of blocks.
  int block_bytes;

  int64_t bytes(int64_t weights) const { return weights / block_weights * block_bytes; }
};

std::span<const FormatInfo> all_formats();
const FormatInfo& info(Format format);
std::optional<Format> find_format(std::string_view name);
std::optional<Format> find_format(uint32_t gguf_id);

// GQH4, GQH3 and GQH2_H, which cannot be decoded without their header.
bool has_grid(Format format);

// What a tensor stores once, beside its blocks.
struct Header {
  float scale = 1;        // GQH's tensor scale, or the global scale of NVFP4 and FP8.
  float input_scale = 0;  // NVFP4's calibrated activation scale, stored in the same direction; 0 if there is none.
  bool divides = false;   // The scales are divisors, as compressed-tensors stores those of NVFP4.
  uint8_t grid = 0;       // GQH's grid code.
};

}  // namespace nibble
