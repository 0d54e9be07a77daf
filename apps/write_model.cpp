#include "write_model.h"

#include <fmt/base.h>

#include <filesystem>
#include <map>
#include <tuple>

#include "io/file.h"
#include "io/gguf.h"
#include "io/gguf_layout.h"
#include "progress_bar.h"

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
  void print(std::string_view label) const {
    fmt::print("{:<8}{:>9}{:>14}{:>11.1f}{:>13.2f}\n", label, tensors, weights, bytes / 1e6, 8.0 * bytes / weights);
  }
};

void print_sizes(const Checkpoint& checkpoint) {
  std::map<Format, Tally> tallies;
  Tally total;
  for (const Weight& weight : checkpoint.tensors) {
    tallies[weight.format].add(weight);
    total.add(weight);
  }
  fmt::print("{:<8}{:>9}{:>14}{:>11}{:>13}\n", "type", "tensors", "weights", "MB", "bits/weight");
  for (const auto& [format, tally] : tallies) tally.print(info(format).name);
  total.print("total");
}

void print_fallbacks(const std::vector<Assignment>& assignments) {
  std::map<std::tuple<Format, Format, int64_t>, int> counts;
  for (const auto& [tensor, wanted, format, super_weight] : assignments) {
    if (format != wanted && super_weight == 0) ++counts[{wanted, format, tensor.shape.back()}];
  }
  for (const auto& [fallback, count] : counts) {
    const auto& [wanted, format, cols] = fallback;
    fmt::print("{} {} {} instead of {}: a row of {} weights is not a multiple of {}\n", count,
               count == 1 ? "tensor is" : "tensors are", info(format).name, info(wanted).name, cols,
               info(wanted).block_weights);
  }
}

void print_super_weights(const std::vector<Assignment>& assignments) {
  for (const auto& [tensor, wanted, format, super_weight] : assignments) {
    if (super_weight == 0) continue;
    fmt::print(
        "{} is {} instead of {}: it has a super weight, {:.0f} times its column's mean, and low bits would "
        "drown that column\n",
        tensor.name, info(format).name, info(wanted).name, super_weight);
  }
}

// If `source` is a part of a split file, the path of the part that is numbered like `output`.
std::string sibling_part(const std::string& source, const std::string& output) {
  const size_t suffix = gguf::part_suffix(0, 1).size();
  const bool split = std::min(source.size(), output.size()) >= suffix &&
                     source.find("-of-", source.size() - suffix) != std::string::npos;
  return split ? source.substr(0, source.size() - suffix) + output.substr(output.size() - suffix) : source;
}

}  // namespace

void add_output_flags(CLI::App& command, OutputFlags& output) {
  command.add_option("OUT", output.path, "The GGUF file to write")->required();
  command
      .add_option("--split-size", output.split_bytes, "Write parts of about this size at most, such as 500MB or 4GiB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description("SIZE"))
      ->check(CLI::PositiveNumber.description(""));
}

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

void write_model(const PlannedModel& model, const OutputFlags& output, const std::string& source) {
  for (const std::string& path : gguf_paths(model.checkpoint, output.path, output.split_bytes))
    check_output(path, source);
  const std::vector<std::string> paths = write_gguf(model.checkpoint, output.path, progress_bar(), output.split_bytes);
  print_sizes(model.checkpoint);
  print_fallbacks(model.assignments);
  print_super_weights(model.assignments);
  if (paths.size() > 1) fmt::print("wrote {} parts; open the model as {}\n", paths.size(), paths.front());
}

}  // namespace nibble
