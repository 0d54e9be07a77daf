#include <algorithm>
#include <bit>
#include <set>
#include <type_traits>
#include <utility>

#include "core/error.h"
#include "core/math.h"
#include "io/binary.h"
#include "io/gguf.h"
#include "io/gguf_layout.h"
#include "io/gqh_headers.h"

namespace nibble {

bool gguf::is_container_key(std::string_view key) {
  return key == kAlignmentKey || key == kPartKey || key == kPartCountKey || key == kTensorCountKey ||
         key == kPaddingKey || key == kGqhHeadersKey;
}

std::string gguf::part_suffix(int64_t part, int64_t count) {
  std::string suffix;
  fmt::format_to(std::back_inserter(suffix), "-{:05}-of-{:05}.gguf", part + 1, count);
  return suffix;
}

namespace {

// Real files have some 60 keys, 2,000 tensors, lists of 500,000 merges and 11 MB before their data.
constexpr uint64_t kMaxKeys = 1 << 13;
constexpr uint64_t kMaxTensors = 1 << 17;
constexpr uint64_t kMaxListItems = 1 << 22;
constexpr uint64_t kMaxNameBytes = 1 << 10;
constexpr size_t kMaxDirectoryBytes = 128 << 20;
constexpr int kMaxListDepth = 8;

// The types of ggml that are no format of nibble.
constexpr std::pair<uint32_t, StoredType> kOtherTypes[] = {
    {9, {"Q8_1", 32, 36}},
    {15, {"Q8_K", 256, 292}},
    {19, {"IQ1_S", 256, 50}},
    {24, StoredType::plain<int8_t>("I8")},
    {25, StoredType::plain<int16_t>("I16")},
    {26, StoredType::plain<int32_t>("I32")},
    {27, StoredType::plain<int64_t>("I64")},
    {28, StoredType::plain<double>("F64")},
    {29, {"IQ1_M", 256, 56}},
    {34, {"TQ1_0", 256, 54}},
    {35, {"TQ2_0", 256, 66}},
    {41, {"Q1_0", 128, 18}},
    {42, {"Q2_0", 64, 18}},
};

StoredType stored_type(uint32_t id, std::string_view tensor) {
  if (const std::optional<Format> format = find_format(id)) return StoredType::of(*format);
  for (const auto& [other_id, type] : kOtherTypes) {
    if (other_id == id) return type;
  }
  throw InvalidInput("tensor {:?} has the unknown type {}; the file is damaged or made for another engine", tensor, id);
}

template <typename Count>
Count read_count(BinaryReader& in, uint64_t limit, std::string_view things) {
  const auto count = in.read<Count>();
  if (count > limit)
    throw InvalidInput("the file claims {} {}, and the limit is {}; it is damaged", count, things, limit);
  return count;
}

std::string read_name(BinaryReader& in) {
  return std::string(in.take(read_count<uint64_t>(in, kMaxNameBytes, "bytes in a name")));
}

template <typename T>
void read_into(BinaryReader& in, T& number) {
  number = in.read<T>();
}
void read_into(BinaryReader& in, bool& flag) { flag = in.read<uint8_t>() != 0; }
void read_into(BinaryReader& in, std::string& text) { text = in.take(in.read<uint64_t>()); }
template <typename T>
void read_into(BinaryReader& in, std::vector<T>& list) {
  for (auto left = read_count<uint64_t>(in, kMaxListItems, "items in a list"); left > 0; --left) {
    T item{};
    read_into(in, item);
    list.push_back(std::move(item));
  }
}

template <size_t kIndex = 0>
Metadata::Value empty_value(size_t index) {
  if constexpr (kIndex + 1 < std::variant_size_v<Metadata::Value>) {
    if (index != kIndex) return empty_value<kIndex + 1>(index);
  }
  return Metadata::Value(std::in_place_index<kIndex>);
}

// A list of lists is valid, but no model has one and ggml reads none: it is passed over and gives nothing.
std::optional<Metadata::Value> read_value(BinaryReader& in, uint32_t id, int depth = 0) {
  const bool list = id == gguf::kArrayId;
  if (list) id = in.read<uint32_t>();
  if (id == gguf::kArrayId) {
    if (depth == kMaxListDepth) throw InvalidInput("lists are nested more than {} deep", kMaxListDepth);
    for (auto left = read_count<uint64_t>(in, kMaxListItems, "items in a list"); left > 0; --left) {
      read_value(in, id, depth + 1);
    }
    return std::nullopt;
  }
  constexpr size_t kScalars = std::size(gguf::kScalarIds);
  const size_t scalar = std::ranges::find(gguf::kScalarIds, id) - gguf::kScalarIds;
  if (scalar == kScalars) throw InvalidInput("the value type {} is unknown; the file is damaged", id);
  Metadata::Value value = empty_value(list ? kScalars + scalar : scalar);
  std::visit([&](auto& stored) { read_into(in, stored); }, value);
  return value;
}

void read_version(BinaryReader& in) {
  if (in.take(gguf::kMagic.size()) != gguf::kMagic) throw InvalidInput("not a GGUF file: it does not start with GGUF");
  const auto version = in.read<uint32_t>();
  if (version == gguf::kVersion << 24) throw InvalidInput("big-endian GGUF files are not supported");
  if (version != 2 && version != gguf::kVersion) {
    throw InvalidInput("GGUF version {} is not supported; nibble reads versions 2 and 3", version);
  }
}

Metadata read_keys(BinaryReader& in, uint64_t count) {
  Metadata metadata;
  for (; count > 0; --count) {
    const std::string key = read_name(in);
    if (metadata.find_value(key) != nullptr) throw InvalidInput("the key {:?} occurs twice", key);
    try {
      if (auto value = read_value(in, in.read<uint32_t>())) metadata.set(key, *std::move(value));
    } catch (const InvalidInput& error) {
      throw InvalidInput("key {:?}: {}", key, error.what());
    }
  }
  return metadata;
}

TensorFile open_part(const std::string& path) {
  const Bytes bytes = map_file(path);
  return naming(path, [&] { return parse_gguf(bytes); });
}

GqhHeaders read_gqh_headers(const TensorFile& file) {
  const auto first = std::ranges::find_if(
      file.tensors(), [](const StoredTensor& tensor) { return tensor.type.format && has_grid(*tensor.type.format); });
  if (first == file.tensors().end()) return {};
  const auto* bytes = std::get_if<std::vector<uint8_t>>(file.metadata.find_value(kGqhHeadersKey));
  if (bytes == nullptr) {
    throw InvalidInput("tensor {:?} is {} and needs a header, but the key {} is missing or is no list of bytes",
                       first->name, first->type.name, kGqhHeadersKey);
  }
  return parse_gqh_headers(*bytes);
}

Header gqh_header(const StoredTensor& tensor, const GqhHeaders& headers) {
  const auto entry = headers.find(tensor.name);
  if (entry == headers.end()) throw InvalidInput("tensor {:?} has no header in {}", tensor.name, kGqhHeadersKey);
  if (entry->second.format != tensor.type.format) {
    throw InvalidInput("tensor {:?} is {}, but its header in {} is for {}", tensor.name, tensor.type.name,
                       kGqhHeadersKey, info(entry->second.format).name);
  }
  if (tensor.shape.size() != 2 || tensor.shape[1] == 0) {
    throw InvalidInput("tensor {:?} has the shape {}, but {} is for matrices", tensor.name, shape_text(tensor.shape),
                       tensor.type.name);
  }
  return entry->second.header;
}

// Adds the tensors that hold its scales to `folded`.
Weight with_scales(const StoredTensor& tensor, const TensorFile& file, std::set<std::string>& folded) {
  const auto companion = [&](const char* suffix) {
    const StoredTensor* found = file.find(module_name(tensor.name) + suffix);
    if (found == nullptr) found = file.find(tensor.name + suffix);
    if (found != nullptr) folded.insert(found->name);
    return found;
  };
  Header header;
  if (const StoredTensor* input_scale = companion(".input_scale")) header.input_scale = input_scale->scale();
  if (const StoredTensor* scale = companion(".scale")) {
    if (tensor.type.format == Format::kFp8) return tensor.scaled_weight(*scale, header);
    header.scale = scale->scale();
  }
  return tensor.weight(header);
}

}  // namespace

TensorFile parse_gguf(const Bytes& bytes) {
  BinaryReader in(bytes.text().substr(0, kMaxDirectoryBytes), "the file's directory");
  read_version(in);
  auto tensor_count = read_count<uint64_t>(in, kMaxTensors, "tensors");
  TensorFile file;
  file.metadata = read_keys(in, read_count<uint64_t>(in, kMaxKeys, "keys"));
  const int64_t alignment = file.metadata.find<int64_t>(gguf::kAlignmentKey).value_or(gguf::kDefaultAlignment);
  if (alignment <= 0 || !std::has_single_bit<uint64_t>(alignment)) {
    throw InvalidInput("{} is {}, which is not a power of two", gguf::kAlignmentKey, alignment);
  }

  std::vector<std::pair<StoredTensor, uint64_t>> directory;
  for (; tensor_count > 0; --tensor_count) {
    StoredTensor tensor{read_name(in)};
    tensor.shape.resize(read_count<uint32_t>(in, StoredTensor::kMaxDimensions, "dimensions in a tensor"));
    for (auto length = tensor.shape.rbegin(); length != tensor.shape.rend(); ++length) *length = in.read<int64_t>();
    tensor.type = stored_type(in.read<uint32_t>(), tensor.name);
    directory.emplace_back(std::move(tensor), in.read<uint64_t>());
  }

  const int64_t start = std::min(round_up(static_cast<int64_t>(in.position()), alignment), bytes.size);
  const Bytes data = bytes.slice(start, bytes.size - start);
  for (auto& [tensor, offset] : directory) {
    tensor.place(data, offset);
    if (offset % alignment != 0) {
      throw InvalidInput("tensor {:?} lies at offset {}, which is not a multiple of {}", tensor.name, offset,
                         alignment);
    }
    file.add(std::move(tensor));
  }
  file.check_no_overlap();
  return file;
}

TensorFile open_gguf(const std::string& path) {
  TensorFile given = open_part(path);
  const int64_t count = given.metadata.find<int64_t>(gguf::kPartCountKey).value_or(1);
  if (count <= 1) return given;
  const int64_t given_part = given.metadata.get<int64_t>(gguf::kPartKey);
  if (given_part < 0 || given_part >= count) throw InvalidInput("{} claims {} {}", path, gguf::kPartKey, given_part);
  const std::string suffix = gguf::part_suffix(given_part, count);
  if (!path.ends_with(suffix)) {
    throw InvalidInput("{} is one of {} parts, so its name must end in {}", path, count, suffix);
  }

  TensorFile whole;
  for (int64_t index = 0; index < count; ++index) {
    const std::string part_path = path.substr(0, path.size() - suffix.size()) + gguf::part_suffix(index, count);
    TensorFile part = index == given_part ? std::exchange(given, {}) : open_part(part_path);
    naming(part_path, [&] {
      if (part.metadata.find<int64_t>(gguf::kPartKey) != index) throw InvalidInput("it is not part {}", index + 1);
      for (const StoredTensor& tensor : part.tensors()) whole.add(tensor);
    });
    if (index == 0) whole.metadata = std::move(part.metadata);
  }
  const int64_t found = std::ssize(whole.tensors());
  if (const int64_t expected = whole.metadata.find<int64_t>(gguf::kTensorCountKey).value_or(found); expected != found) {
    throw InvalidInput("the parts of {} hold {} tensors instead of {}; they are of different models", path, found,
                       expected);
  }
  return whole;
}

Checkpoint fold_gguf(const TensorFile& file) {
  Checkpoint checkpoint;
  const GqhHeaders gqh_headers = read_gqh_headers(file);
  std::set<std::string> folded;
  for (const StoredTensor& tensor : file.tensors()) {
    const std::optional<Format> format = tensor.type.format;
    if (format && gguf::has_scale_tensors(*format)) {
      checkpoint.tensors.push_back(with_scales(tensor, file, folded));
    } else {
      const bool gqh = format && has_grid(*format);
      checkpoint.tensors.push_back(tensor.weight(gqh ? gqh_header(tensor, gqh_headers) : Header{}));
    }
  }
  std::erase_if(checkpoint.tensors, [&](const Weight& weight) { return folded.contains(weight.name); });
  for (const auto& [key, value] : file.metadata.entries()) {
    if (!gguf::is_container_key(key)) checkpoint.metadata.set(key, value);
  }
  return checkpoint;
}

Checkpoint read_gguf(const std::string& path) {
  const TensorFile file = open_gguf(path);
  return naming(path, [&] { return fold_gguf(file); });
}

}  // namespace nibble
