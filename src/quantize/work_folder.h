#pragma once

#include <chrono>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/checkpoint.h"

namespace nibble {

// Where a calibration keeps what it has finished, so that it needs little memory and a later run can go on from there.
// Each piece is a GGUF file that appears whole or not at all. Its name starts with a key that stands for all that the
// piece depends on, so the pieces of another model or text are never mistaken for it.
class WorkFolder {
 public:
  // Creates the folder if it is missing.
  explicit WorkFolder(std::string path);
  // The same folder, for pieces that also depend on `settings`.
  WorkFolder with(std::string_view settings) const;

  bool has(std::string_view piece) const;
  Checkpoint read(std::string_view piece) const;
  void write(std::string_view piece, const Checkpoint& contents) const;
  void erase(std::string_view piece) const;
  // Throws unless its disk has so much room.
  void require_space(int64_t bytes) const;
  // Removes the pieces of this key and of those made `with` it, and the folder if that leaves it empty.
  void clear() const;

 private:
  std::string path_of(std::string_view piece) const;

  std::string path_;
  std::string key_;
};

// Keeps the state of a pass, which takes gigabytes, as often as costs no more than a few percent of the time.
class OccasionalSaver {
 public:
  OccasionalSaver(const WorkFolder& folder, std::string_view piece) : folder_(folder), piece_(piece) {}

  // Always the first time.
  void save(const Checkpoint& state);

 private:
  const WorkFolder& folder_;
  std::string_view piece_;
  std::chrono::steady_clock::time_point due_;
};

// A tensor of a piece that refers to `values` and does not copy them.
Weight borrowed(std::string name, std::span<const float> values);

}  // namespace nibble
