// What the GGUF reader and writer agree on. A file is the magic, the version, the counts of tensors and of keys, the
// keys, the tensor directory, and then the aligned tensor data.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "formats/format.h"

namespace nibble::gguf {

inline constexpr std::string_view kMagic = "GGUF";
inline constexpr uint32_t kVersion = 3;
inline constexpr int64_t kDefaultAlignment = 32;

// The file's id for each scalar alternative of Metadata::Value. Its array alternatives follow in the same order.
inline constexpr uint32_t kScalarIds[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 12};
inline constexpr uint32_t kArrayId = 9;

inline constexpr char kAlignmentKey[] = "general.alignment";
inline constexpr char kPartKey[] = "split.no";  // From 0.
inline constexpr char kPartCountKey[] = "split.count";
inline constexpr char kTensorCountKey[] = "split.tensors.count";
inline constexpr char kPaddingKey[] = "nibble.padding";

// Whether `X.weight` may have the tensors `X.scale` and `X.input_scale` beside it.
constexpr bool has_scale_tensors(Format format) { return format == Format::kNvfp4 || format == Format::kFp8; }

// Whether a key describes one file rather than the model in it.
bool is_container_key(std::string_view key);

// As in "-00002-of-00003.gguf", for part 1 of 3.
std::string part_suffix(int64_t part, int64_t count);

}  // namespace nibble::gguf
