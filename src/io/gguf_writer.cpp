// Headers and scales are known only once a tensor is loaded, so each file's data is written first, behind room for the
// largest directory that it could need, and the directory last.
#include <algorithm>
#include <deque>
#include <span>
#include <type_traits>

#include "core/error.h"
#include "core/math.h"
#include "io/binary.h"
#include "io/gguf.h"
#include "io/gguf_layout.h"
#include "io/gqh_headers.h"

namespace nibble {
namespace {

constexpr size_t kMaxParts = 512;  // All are open at once, and a process may usually open 1,024 files.

int64_t aligned(int64_t bytes) { return round_up(bytes, gguf::kDefaultAlignment); }

template <typename T>
void append(std::string& out, const T& number) {
  append_binary(out, number);
}
void append(std::string& out, const std::string& text) {
  append_binary<uint64_t>(out, text.size());
  out += text;
}
template <typename T>
void append(std::string& out, const std::vector<T>& list) {
  append_binary<uint64_t>(out, list.size());
  for (const T& item : list) append(out, item);
}

// Keys or directory entries, as they lie in the file.
struct Section {
  std::string bytes;
  uint64_t count = 0;

  void add_key(const std::string& key, const Metadata::Value& value) {
    constexpr size_t kScalars = std::size(gguf::kScalarIds);
    append(bytes, key);
    if (value.index() >= kScalars) append(bytes, gguf::kArrayId);
    append(bytes, gguf::kScalarIds[value.index() % kScalars]);
    std::visit([&](const auto& stored) { append(bytes, stored); }, value);
    ++count;
  }

  void add_tensor(const std::string& name, Format format, const std::vector<int64_t>& shape, int64_t offset) {
    append(bytes, name);
    append_binary<uint32_t>(bytes, shape.size());
    std::for_each(shape.rbegin(), shape.rend(), [&](int64_t length) { append(bytes, length); });
    append(bytes, info(format).gguf_id);
    append(bytes, offset);
    ++count;
  }
};

std::string directory(const Section& keys, const Section& tensors) {
  std::string out(gguf::kMagic);
  append(out, gguf::kVersion);
  append(out, tensors.count);
  append(out, keys.count);
  return out + keys.bytes + tensors.bytes;
}

std::string scale_name(const Weight& weight) { return module_name(weight.name) + ".scale"; }
std::string input_scale_name(const Weight& weight) { return module_name(weight.name) + ".input_scale"; }

// One file of the output.
class Part {
 public:
  Part(const std::string& path, std::span<const Weight> weights, const Section& keys) : file_(path) {
    Section most;
    for (const Weight& weight : weights) {
      most.add_tensor(weight.name, weight.format, weight.shape, 0);
      if (!gguf::has_scale_tensors(weight.format)) continue;
      most.add_tensor(scale_name(weight), Format::kF32, {1}, 0);
      most.add_tensor(input_scale_name(weight), Format::kF32, {1}, 0);
    }
    data_start_ = aligned(std::ssize(directory(keys, most)));
  }

  OutputFile& file() { return file_; }
  uint64_t tensor_count() const { return tensors_.count; }

  void write(const Weight& weight, const Matrix& matrix) {
    write(weight.name, weight.format, weight.shape, matrix.data.get(), matrix.bytes());
    if (!gguf::has_scale_tensors(weight.format)) return;
    const Header& header = matrix.header;
    const auto multiplier = [&](float scale) { return header.divides ? 1 / scale : scale; };
    std::vector<float> scales = matrix.row_scales.empty() ? std::vector{1.0F} : matrix.row_scales;
    for (float& scale : scales) scale *= multiplier(header.scale);
    if (scales != std::vector{1.0F}) write(scale_name(weight), scales);
    if (header.input_scale != 0) write(input_scale_name(weight), {multiplier(header.input_scale)});
  }

  // `keys` are as long as those given at the start. One more takes up the room of the scales that were not needed.
  void finish(Section keys) {
    const int64_t spare = data_start_ - std::ssize(directory(keys, tensors_));
    if (spare >= gguf::kDefaultAlignment) {
      Section empty;
      empty.add_key(gguf::kPaddingKey, std::string());
      keys.add_key(gguf::kPaddingKey, std::string(spare - empty.bytes.size(), ' '));
    }
    file_.write(0, directory(keys, tensors_));
    file_.resize(data_start_ + data_bytes_);
    file_.flush();
  }

 private:
  void write(const std::string& name, const std::vector<float>& values) {
    write(name, Format::kF32, {std::ssize(values)}, values.data(), values.size() * sizeof(float));
  }

  void write(const std::string& name, Format format, const std::vector<int64_t>& shape, const void* data, size_t size) {
    tensors_.add_tensor(name, format, shape, data_bytes_);
    file_.write(data_start_ + data_bytes_, {static_cast<const char*>(data), size});
    data_bytes_ += aligned(static_cast<int64_t>(size));
  }

  OutputFile file_;
  Section tensors_;
  int64_t data_start_ = 0;
  int64_t data_bytes_ = 0;
};

std::vector<std::span<const Weight>> split(std::span<const Weight> weights, int64_t max_part_bytes) {
  std::vector<std::span<const Weight>> groups;
  size_t first = 0;
  int64_t bytes = 0;
  for (size_t index = 0; index < weights.size() && max_part_bytes > 0; ++index) {
    if (index > first && bytes + weights[index].bytes() > max_part_bytes) {
      groups.push_back(weights.subspan(first, index - first));
      first = index;
      bytes = 0;
    }
    bytes += weights[index].bytes();
  }
  groups.push_back(weights.subspan(first));
  if (groups.size() > kMaxParts) {
    throw InvalidInput("parts of {} bytes would make {} files, and the limit is {}; choose a larger size",
                       max_part_bytes, groups.size(), kMaxParts);
  }
  return groups;
}

}  // namespace

std::vector<std::string> gguf_paths(const Checkpoint& checkpoint, const std::string& path, int64_t max_part_bytes) {
  const int64_t count = std::ssize(split(checkpoint.tensors, max_part_bytes));
  if (count == 1) return {path};
  std::vector<std::string> paths(count, path.substr(0, path.ends_with(".gguf") ? path.rfind('.') : path.size()));
  for (int64_t part = 0; part < count; ++part) paths[part] += gguf::part_suffix(part, count);
  return paths;
}

std::vector<std::string> write_gguf(const Checkpoint& checkpoint, const std::string& path, const Progress& progress,
                                    int64_t max_part_bytes) {
  GqhHeaders gqh_headers;
  int64_t total_bytes = 0;
  for (const Weight& weight : checkpoint.tensors) {
    if (has_grid(weight.format)) gqh_headers[weight.name].format = weight.format;
    total_bytes += weight.bytes();
  }
  const std::vector<std::span<const Weight>> groups = split(checkpoint.tensors, max_part_bytes);
  int32_t tensor_count = 0;
  const auto keys_of = [&](size_t part) {
    Section keys;
    if (part == 0) {
      for (const auto& [key, value] : checkpoint.metadata.entries()) {
        if (!gguf::is_container_key(key)) keys.add_key(key, value);
      }
      if (!gqh_headers.empty()) keys.add_key(kGqhHeadersKey, serialize_gqh_headers(gqh_headers));
    }
    if (groups.size() > 1) {
      keys.add_key(gguf::kPartKey, static_cast<uint16_t>(part));
      keys.add_key(gguf::kPartCountKey, static_cast<uint16_t>(groups.size()));
      keys.add_key(gguf::kTensorCountKey, tensor_count);
    }
    return keys;
  };

  std::vector<std::string> paths = gguf_paths(checkpoint, path, max_part_bytes);
  std::deque<Part> parts;
  for (size_t index = 0; index < groups.size(); ++index) {
    parts.emplace_back(paths[index], groups[index], keys_of(index));
  }
  require_space(parts.front().file(), path, total_bytes);

  const std::string task = "Writing " + path;
  int64_t done_bytes = 0;
  if (progress) progress(task, 0, total_bytes);
  for (size_t index = 0; index < groups.size(); ++index) {
    for (const Weight& weight : groups[index]) {
      const Matrix matrix = weight.load();
      if (matrix.format != weight.format || matrix.bytes() != weight.bytes()) {
        throw Error("tensor {:?} did not load with the type and shape that it declared", weight.name);
      }
      if (has_grid(weight.format)) gqh_headers[weight.name].header = matrix.header;
      parts[index].write(weight, matrix);
      if (progress) progress(task, done_bytes += weight.bytes(), total_bytes);
    }
    tensor_count += static_cast<int32_t>(parts[index].tensor_count());
  }

  for (size_t index = 0; index < parts.size(); ++index) parts[index].finish(keys_of(index));
  // The first part, which is the one that users name, comes last.
  std::for_each(parts.rbegin(), parts.rend(), [](Part& part) { part.file().publish(); });
  return paths;
}

}  // namespace nibble
