#include "ops/census.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "ops/describe.h"

namespace nibble {

void Census::add(const Program& program, RowKind kind, std::span<const OpRecord> records) {
  if (descriptions_.empty()) std::ranges::transform(program.ops, std::back_inserter(descriptions_), describe);
  const int select = select_index(program);
  for (const OpRecord& record : records) {
    const std::string& op = descriptions_[record.op];
    const RowKind op_kind = record.op > select ? RowKind::kDecode : kind;
    Line& line = lines_[{op, op_kind, record.rows, record.route}];
    if (line.calls++ == 0) line = {op, op_kind, record.rows, std::string(record.route->name), 1};
    line.ms += record.ms;
  }
}

std::vector<Census::Line> Census::lines() const {
  std::vector<Line> sorted;
  sorted.reserve(lines_.size());
  for (const auto& [key, line] : lines_) sorted.push_back(line);
  std::ranges::stable_sort(sorted, std::greater(), &Line::ms);
  return sorted;
}

std::string Census::table() const {
  const std::vector<Line> sorted = lines();
  double total_ms = 0;
  for (const Line& line : sorted) total_ms += line.ms;
  std::string text = fmt::format("{:<36} {:<6} {:>5}  {:<22} {:>8} {:>10} {:>9} {:>6}\n", "operator", "kind", "rows",
                                 "route", "calls", "ms", "µs/call", "share");
  for (const Line& line : sorted) {
    text += fmt::format("{:<36} {:<6} {:>5}  {:<22} {:>8} {:>10.2f} {:>9.1f} {:>5.1f}%\n", line.op,
                        kind_name(line.kind), line.rows, line.route, line.calls, line.ms, 1000 * line.ms / line.calls,
                        total_ms > 0 ? 100 * line.ms / total_ms : 0);
  }
  return text;
}

}  // namespace nibble
