#include "quantize/work_folder.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <filesystem>
#include <utility>

#include "io/file.h"
#include "io/gguf.h"
#include "io/sha256.h"

namespace nibble {
namespace {

constexpr size_t kKeyLetters = 12;

}  // namespace

WorkFolder::WorkFolder(std::string path) : path_(std::move(path)) {
  std::error_code error;
  std::filesystem::create_directory(path_, error);
  if (error) throw InvalidInput("cannot create the work folder {:?}: {}", path_, error.message());
}

WorkFolder WorkFolder::with(std::string_view settings) const {
  WorkFolder narrower = *this;
  narrower.key_ += sha256(settings.data(), settings.size()).substr(0, kKeyLetters) + "-";
  return narrower;
}

std::string WorkFolder::path_of(std::string_view piece) const {
  return fmt::format("{}/{}{}.gguf", path_, key_, piece);
}

bool WorkFolder::has(std::string_view piece) const { return is_file(path_of(piece)); }
Checkpoint WorkFolder::read(std::string_view piece) const { return read_gguf(path_of(piece)); }
void WorkFolder::write(std::string_view piece, const Checkpoint& contents) const {
  write_gguf(contents, path_of(piece));
}
void WorkFolder::erase(std::string_view piece) const { std::filesystem::remove(path_of(piece)); }

void WorkFolder::require_space(int64_t bytes) const { nibble::require_space(File(path_, O_RDONLY), path_, bytes); }

void WorkFolder::clear() const {
  for (const auto& entry : std::filesystem::directory_iterator(path_)) {
    if (entry.path().filename().string().starts_with(key_)) std::filesystem::remove(entry);
  }
  if (std::filesystem::is_empty(path_)) std::filesystem::remove(path_);
}

void OccasionalSaver::save(const Checkpoint& state) {
  constexpr int kWorkPerSave = 30;
  const auto start = std::chrono::steady_clock::now();
  if (start < due_) return;
  folder_.write(piece_, state);
  due_ = start + kWorkPerSave * (std::chrono::steady_clock::now() - start);
}

Weight borrowed(std::string name, std::span<const float> values) {
  const std::shared_ptr<const uint8_t> data(std::shared_ptr<void>(), reinterpret_cast<const uint8_t*>(values.data()));
  return resident(std::move(name), {Format::kF32, 1, std::ssize(values), data});
}

}  // namespace nibble
