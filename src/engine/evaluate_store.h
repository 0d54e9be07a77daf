// A reference's predictions in a file, so that it runs once however many models are scored against it.
//
// The file is the magic, four int32 (vocabulary, window size, first scored position, windows), the windows' tokens as
// int32, and a uint16 for each token of each scored row: how far its logit lies below the row's best, in 1/1024 nat.
// That rounding adds about 4e-8 to a KL divergence.
#pragma once

#include <fstream>
#include <string>

#include "engine/evaluate.h"
#include "io/file.h"

namespace nibble {

class ReferenceWriter {
 public:
  // Throws at once if the disk has no room for all of it.
  ReferenceWriter(const std::string& path, const ScoredText& windows, int vocabulary);

  void append(std::span<const float> rows);
  void publish() { file_.publish(); }

 private:
  OutputFile file_;
  int vocabulary_;
  int64_t written_bytes_ = 0;
};

class StoredReference : public Predictions {
 public:
  static bool is_one(const std::string& path);
  // `most_windows` of 0 takes all. Throws InvalidInput if the file is damaged.
  StoredReference(const std::string& path, int most_windows);

  const ScoredText& windows() const { return windows_; }
  int vocabulary() const override { return vocabulary_; }
  void next(std::span<float> rows) override;

 private:
  std::string path_;
  std::ifstream file_;  // Read, not mapped, so that it never counts as the process's memory.
  int vocabulary_ = 0;
  ScoredText windows_;
};

}  // namespace nibble
