#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "ops/backend.h"

namespace nibble {

// Calls and time by operator, width and route. Times are 0 unless BackendOptions::timed is set.
class Census {
 public:
  struct Line {
    std::string op;  // As `describe` gives it.
    RowKind kind = RowKind::kDecode;
    int rows = 0;
    std::string route;
    int64_t calls = 0;
    double ms = 0;  // Of all calls.
  };

  // Counts one pass. All passes are of the same program.
  void add(const Program& program, RowKind kind, std::span<const OpRecord> records);

  // The costliest first.
  std::vector<Line> lines() const;
  std::string table() const;

 private:
  std::vector<std::string> descriptions_;  // Of each operator.
  std::map<std::tuple<std::string, RowKind, int, const Route*>, Line> lines_;
};

}  // namespace nibble
