#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "api/hub_options.h"
#include "api/options.h"
#include "commands.h"
#include "core/error.h"
#include "core/parallel.h"
#include "flags.h"
#include "io/gguf.h"
#include "io/safetensors.h"
#include "models/open.h"
#include "progress_bar.h"

namespace nibble {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kDumpWeights = 1 << 22;  // Decoded at a time.
constexpr size_t kShownItems = 8;
constexpr size_t kShownBytes = 80;

struct InspectOptions {
  std::string source;
  bool json = false;
  std::optional<std::string> dump;
  SessionOptions session;
};

void check_output(bool succeeded) {
  if (!succeeded) throw Error("cannot write to standard output: {}", std::strerror(errno));
}

// In a file, only the tensor asked for needs a type that nibble decodes.
Weight find_weight(const std::string& path, const std::string& name) {
  Checkpoint checkpoint;
  if (is_folder(path)) {
    checkpoint = open_checkpoint(path);
  } else if (is_safetensors(map_file(path))) {
    checkpoint.tensors = fold_safetensors(open_safetensors(path).only(name));
  } else {
    const TensorFile file = open_gguf(path);
    checkpoint = file.find(name) ? fold_gguf(file.only(name)) : open_checkpoint(path);  // It may be half of one.
  }
  const Weight* weight = checkpoint.find(name);
  if (weight == nullptr) throw InvalidInput("{} has no tensor {:?}; without --dump, the names are listed", path, name);
  return *weight;
}

void dump(const Weight& weight) {
  if (isatty(STDOUT_FILENO)) throw InvalidInput("--dump writes binary data; redirect it to a file or a pipe");
  if (weight.bytes() == 0) return;
  const Matrix matrix = weight.load();
  const int64_t step = std::min(matrix.rows, 1 + kDumpWeights / matrix.cols);
  std::vector<float> values(step * matrix.cols);
  for (int64_t first = 0; first < matrix.rows; first += step) {
    const int64_t rows = std::min(step, matrix.rows - first);
    parallel_for(rows, rows_per_task(matrix.cols), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        decode_row(matrix, first + row, std::span(values).subspan(row * matrix.cols));
      }
    });
    check_output(std::fwrite(values.data(), rows * matrix.cols * sizeof(float), 1, stdout) == 1);
  }
}

struct Totals {
  int64_t tensors = 0;
  int64_t weights = 0;
  int64_t bytes = 0;

  Json json() const {
    const double bits = weights == 0 ? 0 : 8.0 * static_cast<double>(bytes) / static_cast<double>(weights);
    return {{"tensors", tensors}, {"weights", weights}, {"bytes", bytes}, {"bits_per_weight", bits}};
  }
};

// Collects what is printed, in the shape of the JSON output.
class Report {
 public:
  explicit Report(const Metadata& metadata) {
    for (const auto& [key, value] : metadata.entries()) {
      std::visit([&, &key = key](const auto& stored) { metadata_[key] = stored; }, value);
    }
  }

  void add(const std::string& name, std::string_view type, const std::vector<int64_t>& shape, int64_t weights,
           int64_t bytes) {
    tensors_.push_back({{"name", name}, {"type", type}, {"shape", shape}, {"bytes", bytes}});
    for (Totals* totals : {&total_, &types_[std::string(type)]}) {
      ++totals->tensors;
      totals->weights += weights;
      totals->bytes += bytes;
    }
  }

  Json json() && {
    Json types = Json::object();
    for (const auto& [type, totals] : types_) types[type] = totals.json();
    return {{"metadata", std::move(metadata_)},
            {"tensors", std::move(tensors_)},
            {"types", std::move(types)},
            {"total", total_.json()}};
  }

 private:
  Json metadata_ = Json::object();
  Json tensors_ = Json::array();
  std::map<std::string, Totals> types_;
  Totals total_;
};

Json describe_safetensors(const TensorFile& file) {
  Report report(file.metadata);
  for (const StoredTensor& tensor : file.tensors()) {
    report.add(tensor.name, tensor.type.name, tensor.shape, tensor.count(), tensor.bytes.size);
  }
  return std::move(report).json();
}

// What `run` would allocate with the same options, or why it would refuse the file.
Json describe_memory(const Checkpoint& checkpoint, const EngineOptions& options) {
  ModelConfig config;
  try {
    config = read_config(checkpoint);
  } catch (const InvalidInput& error) {
    return {{"error", error.what()}};
  }
  if (config.dflash) return {{"error", "a drafter runs only beside its model"}};
  const std::unique_ptr<Backend> backend = make_backend(options.device, options.backend);
  const Blueprint blueprint =
      draw_blueprint(*backend, checkpoint, config, config.vocabulary, options.capacity, options.draft);
  const Limits& limits = blueprint.limits;
  const MemoryPlan plan = backend->plan(blueprint.forward.program, limits);
  const DeviceInfo device = backend->device();
  return {{"device", device.backend},          {"context", limits.context},
          {"weight_bytes", plan.weight_bytes}, {"cache_bytes", plan.cache_bytes},
          {"state_bytes", plan.state_bytes},   {"workspace_bytes", plan.workspace_bytes},
          {"total_bytes", plan.total_bytes()}, {"free_bytes", device.free_bytes}};
}

Json describe(const Checkpoint& checkpoint, const EngineOptions& options) {
  Report report(checkpoint.metadata);
  for (const Weight& weight : checkpoint.tensors) {
    report.add(weight.name, info(weight.format).name, weight.shape, weight.rows() * weight.cols(), weight.bytes());
  }
  Json result = std::move(report).json();
  result["memory"] = describe_memory(checkpoint, options);
  return result;
}

// A file's text must not steer the terminal.
std::string escaped(std::string_view text) {
  const std::string quoted = fmt::format("{:?}", text);
  return quoted.substr(1, quoted.size() - 2);
}

std::string shown(const Json& value) {
  if (value.is_number_float()) return fmt::format("{:.7g}", value.get<double>());
  if (value.is_string()) {
    const auto text = value.get<std::string_view>();
    if (text.size() <= kShownBytes) return escaped(text);
    return fmt::format("{}... ({} bytes)", escaped(text.substr(0, kShownBytes)), text.size());
  }
  if (!value.is_array()) return value.dump();
  if (value.size() > kShownItems) return fmt::format("{} items", value.size());
  std::string items;
  for (const Json& item : value) items += (items.empty() ? "" : ", ") + shown(item);
  return "[" + items + "]";
}

std::string size_text(const Json& bytes) {
  const auto count = bytes.get<double>();
  if (count >= 1e9) return fmt::format("{:.2f} GB", count / 1e9);
  return count >= 1e6 ? fmt::format("{:.2f} MB", count / 1e6) : fmt::format("{:.2f} kB", count / 1e3);
}

void print_totals(std::string_view type, const Json& totals) {
  fmt::print("  {:<8} {:>8} {:>15} {:>11} {:>8.3f}\n", type, totals["tensors"].get<int64_t>(),
             totals["weights"].get<int64_t>(), size_text(totals["bytes"]), totals["bits_per_weight"].get<double>());
}

void print_memory(const Json& memory) {
  if (memory.contains("error")) {
    fmt::print("\nNot a model that nibble can run: {}\n", memory["error"].get<std::string>());
    return;
  }
  fmt::print("\nMemory needed on {} for {} tokens\n", shown(memory["device"]), shown(memory["context"]));
  for (const auto& [label, key] : {std::pair{"weights", "weight_bytes"},
                                   {"cache", "cache_bytes"},
                                   {"state", "state_bytes"},
                                   {"workspace", "workspace_bytes"},
                                   {"total", "total_bytes"},
                                   {"available", "free_bytes"}}) {
    fmt::print("  {:<10} {:>11}\n", label, size_text(memory[key]));
  }
}

void print(const Json& report) {
  fmt::print("Metadata\n");
  for (const auto& [key, value] : report["metadata"].items()) fmt::print("  {:<44} {}\n", escaped(key), shown(value));
  fmt::print("\nTensors\n");
  for (const Json& tensor : report["tensors"]) {
    fmt::print("  {:<44} {:<8} {:<18} {:>11}\n", escaped(tensor["name"].get<std::string_view>()), shown(tensor["type"]),
               shape_text(tensor["shape"]), size_text(tensor["bytes"]));
  }
  fmt::print("\n{:<10} {:>8} {:>15} {:>11} {:>8}\n", "Types", "tensors", "weights", "size", "bits");
  for (const auto& [type, totals] : report["types"].items()) print_totals(type, totals);
  print_totals("total", report["total"]);
  if (report.contains("memory")) print_memory(report["memory"]);
}

void inspect(const InspectOptions& options) {
  const HubOptions hub = hub_options_from_environment();
  const std::string path = locate_checkpoint(options.source, hub, progress_bar());
  if (options.dump) {
    dump(find_weight(path, *options.dump));
  } else {
    const bool safetensors = !is_folder(path) && is_safetensors(map_file(path));
    const Json report =
        safetensors ? describe_safetensors(open_safetensors(path))
                    : describe(open_checkpoint(options.source, hub), engine_options(options.session, progress_bar()));
    if (options.json) {
      fmt::print("{}\n", report.dump(-1, ' ', false, Json::error_handler_t::replace));
    } else {
      print(report);
    }
  }
  check_output(std::fflush(stdout) == 0);
}

}  // namespace

void add_inspect_command(CLI::App& app) {
  const auto options = std::make_shared<InspectOptions>();
  CLI::App* command = app.add_subcommand("inspect", "Show a file's metadata, types and sizes, and the memory needed");
  command->add_option("FILE", options->source, "A GGUF or safetensors file, a Hugging Face folder or a hub name")
      ->required();
  CLI::Option* json = command->add_flag("--json", options->json, "Print one JSON object");
  command->add_option("--dump", options->dump, "Write this tensor to standard output as little-endian float32")
      ->type_name("TENSOR")
      ->excludes(json);
  add_session_flags(*command, options->session);
  command->callback([options] { inspect(*options); });
}

}  // namespace nibble
