#include "engine/evaluate_store.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/parallel.h"
#include "io/binary.h"

namespace nibble {
namespace {

constexpr std::string_view kMagic = "nibble reference 1\n";
constexpr float kStepsPerNat = 1024;

template <typename T>
std::string_view bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// Only the first of the best logits gets code 0, so rounding never changes the likeliest token.
void encode_row(std::span<const float> logits, std::span<uint16_t> codes) {
  const auto best = std::ranges::max_element(logits);
  std::ranges::transform(logits, codes.begin(), [top = *best](float logit) {
    return static_cast<uint16_t>(std::lrint(std::clamp((top - logit) * kStepsPerNat, 1.0F, 65535.0F)));
  });
  codes[best - logits.begin()] = 0;
}

}  // namespace

ReferenceWriter::ReferenceWriter(const std::string& path, const ScoredText& windows, int vocabulary)
    : file_(path), vocabulary_(vocabulary) {
  std::string head(kMagic);
  for (const int32_t field : {vocabulary, windows.size, windows.score_from, windows.count()})
    append_binary(head, field);
  head += bytes_of(windows.tokens);
  written_bytes_ = std::ssize(head);
  require_space(file_, path, written_bytes_ + windows.rows() * vocabulary * int64_t{sizeof(uint16_t)});
  file_.write(0, head);
}

void ReferenceWriter::append(std::span<const float> rows) {
  std::vector<uint16_t> codes(rows.size());
  parallel_for(std::ssize(rows), vocabulary_, [&](int64_t begin, int64_t /*end*/) {
    encode_row(rows.subspan(begin, vocabulary_), std::span(codes).subspan(begin));
  });
  file_.write(written_bytes_, bytes_of(codes));
  written_bytes_ += std::ssize(bytes_of(codes));
}

bool StoredReference::is_one(const std::string& path) {
  std::string start(kMagic.size(), '\0');
  return is_file(path) && std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start)) &&
         start == kMagic;
}

StoredReference::StoredReference(const std::string& path, int most_windows)
    : path_(path), file_(path, std::ios::binary) {
  const Bytes bytes = map_file(path);
  BinaryReader reader(bytes.text(), path);
  reader.take(kMagic.size());
  vocabulary_ = reader.read<int32_t>();
  const WindowOptions options{reader.read<int32_t>(), reader.read<int32_t>(), most_windows};
  const uint64_t count = reader.read<uint32_t>();
  const std::string_view ids = reader.take(count * std::clamp(options.size, 0, 1 << 24) * sizeof(int32_t));
  std::vector<int32_t> tokens(ids.size() / sizeof(int32_t));
  std::ranges::copy(ids, reinterpret_cast<char*>(tokens.data()));
  windows_ = naming(path, [&] { return cut_for_scoring(std::move(tokens), options); });

  const uint64_t column_bytes = count * windows_.rows_each() * sizeof(uint16_t);
  if (reader.remaining() % column_bytes != 0 || std::cmp_not_equal(reader.remaining() / column_bytes, vocabulary_)) {
    throw InvalidInput("{} is truncated or damaged; make it again with --save-reference", path);
  }
  file_.seekg(static_cast<std::streamoff>(reader.position()));
}

void StoredReference::next(std::span<float> rows) {
  std::vector<uint16_t> codes(rows.size());
  if (!file_.read(reinterpret_cast<char*>(codes.data()), std::ssize(bytes_of(codes))))
    throw Error("cannot read {}", path_);
  std::ranges::transform(codes, rows.begin(), [](uint16_t code) { return static_cast<float>(code) / -kStepsPerNat; });
}

}  // namespace nibble
