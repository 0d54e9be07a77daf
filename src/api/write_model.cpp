#include "api/write_model.h"

#include <fmt/format.h>

#include <filesystem>
#include <map>
#include <tuple>

#include "io/file.h"
#include "io/gguf.h"
#include "io/gguf_layout.h"

namespace nibble {
namespace {

struct Tally {
  int64_t tensors = 0;
  int64_t weights = 0;
  int64_t bytes = 0;

  void add(const Weight& weight) {
    ++tensors;
    weights += weight.rows() * weight.cols();
    bytes += weight.bytes();
  }
  std::string row(std::string_view label) const {
    return fmt::format("{:<8}{:>9}{:>14}{:>11.1f}{:>13.2f}\n", label, tensors, weights, bytes / 1e6,
                       8.0 * bytes / weights);
  }
};

std::string size_table(const Checkpoint& checkpoint) {
  std::map<Format, Tally> tallies;
  Tally total;
  for (const Weight& weight : checkpoint.tensors) {
    tallies[weight.format].add(weight);
    total.add(weight);
  }
  std::string table = fmt::format("{:<8}{:>9}{:>14}{:>11}{:>13}\n", "type", "tensors", "weights", "MB", "bits/weight");
  for (const auto& [format, tally] : tallies) table += tally.row(info(format).name);
  return table + total.row("total");
}

std::string describe_fallbacks(const std::vector<Assignment>& assignments) {
  std::map<std::tuple<Format, Format, int64_t>, int> counts;
  for (const auto& [tensor, wanted, format, super_weight] : assignments) {
    if (format != wanted && super_weight == 0) ++counts[{wanted, format, tensor.shape.back()}];
  }
  std::string lines;
  for (const auto& [fallback, count] : counts) {
    const auto& [wanted, format, cols] = fallback;
    lines += fmt::format("{} {} {} instead of {}: a row of {} weights is not a multiple of {}\n", count,
                         count == 1 ? "tensor is" : "tensors are", info(format).name, info(wanted).name, cols,
                         info(wanted).block_weights);
  }
  return lines;
}

std::string describe_super_weights(const std::vector<Assignment>& assignments) {
  std::string lines;
  for (const auto& [tensor, wanted, format, super_weight] : assignments) {
    if (super_weight == 0) continue;
    lines += fmt::format(
        "{} is {} instead of {}: it has a super weight, {:.0f} times its column's mean, and low bits would "
        "drown that column\n",
        tensor.name, info(format).name, info(wanted).name, super_weight);
  }
  return lines;
}

// If `source` is a part of a split file, the path of the part that is numbered like `output`.
std::string sibling_part(const std::string& source, const std::string& output) {
  const size_t suffix = gguf::part_suffix(0, 1).size();
  const bool split = std::min(source.size(), output.size()) >= suffix &&
                     source.find("-of-", source.size() - suffix) != std::string::npos;
  return split ? source.substr(0, source.size() - suffix) + output.substr(output.size() - suffix) : source;
}

}  // namespace

void check_output(const std::string& output, const std::string& source) {
  if (!is_file(output) || std::filesystem::is_empty(output)) return;
  for (const std::string& path : {source, sibling_part(source, output)}) {
    if (is_file(path) && std::filesystem::equivalent(path, output)) {
      throw InvalidInput("{} is the source, which the output would overwrite; choose another name", output);
    }
  }
  if (!output.ends_with(".gguf") && !map_file(output).text().starts_with(gguf::kMagic)) {
    throw InvalidInput("{} exists and is not a GGUF file, so nibble will not overwrite it; choose another name",
                       output);
  }
}

std::string write_model(const PlannedModel& model, const std::string& output, int64_t split_bytes,
                        const std::string& source, const Progress& progress) {
  for (const std::string& path : gguf_paths(model.checkpoint, output, split_bytes)) check_output(path, source);
  const std::vector<std::string> paths = write_gguf(model.checkpoint, output, progress, split_bytes);
  std::string report =
      size_table(model.checkpoint) + describe_fallbacks(model.assignments) + describe_super_weights(model.assignments);
  if (paths.size() > 1) report += fmt::format("wrote {} parts; open the model as {}\n", paths.size(), paths.front());
  return report;
}

}  // namespace nibble
