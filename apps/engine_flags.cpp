#include "engine_flags.h"

#include <fmt/base.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <functional>
#include <limits>
#include <map>

#include "api/hub_options.h"
#include "core/error.h"

namespace nibble {
namespace {

constexpr size_t kMaxTextBytes = size_t{256} << 20;

template <typename T>
void add_choice(CLI::App& command, const std::string& name, T& value, const std::map<std::string, T>& choices,
                const std::string& description) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.push_back(choice.first);
  const auto choose = [&value, choices](const std::string& chosen) { value = choices.at(chosen); };
  command.add_option_function<std::string>(name, choose, description)
      ->transform(CLI::IsMember(names, CLI::ignore_case));
}

double gigabytes(int64_t bytes) { return static_cast<double>(bytes) / 1e9; }

void add_draft_flags(CLI::App& command, DraftOptions& options) {
  options.kind.reset();
  command.add_option_function<std::string>(
      "--draft", [&options](const std::string& source) { choose_drafter(source, options, progress_bar()); },
      "What drafts tokens: auto, none, ngram, mtp, or a DFlash drafter's file, folder or hub name");
  command.add_option("--draft-block-size", options.block_size, "The most tokens that a round verifies")
      ->check(CLI::Range(2, kMaxBlockSize));
  command.add_flag("--draft-fixed", options.fixed, "Verify every draft, whether or not that pays");
}

}  // namespace

CLI::Option* add_text_flag(CLI::App& command, const std::string& name, std::optional<std::string>& text,
                           const std::string& description) {
  return command.add_option_function<std::string>(
      name, [&text](const std::string& given) { text = given; }, description);
}

void add_device_flag(CLI::App& command, const std::string& name, Device& device, const std::string& description) {
  add_choice(command, name, device, kDeviceNames, description);
}

void add_backend_flags(CLI::App& command, Device& device, BackendOptions& options) {
  add_device_flag(command, "--device", device, "The back end; auto takes the GPU if there is one");
  command.add_option("--threads", options.threads, "CPU threads; by default one for each core")
      ->check(CLI::Range(0, kMaxThreads));
  add_choice(command, "--activations", options.activations, kActivationNames,
             "Bits of the activations in a prompt's matrix products");
  add_choice(command, "--kv-bits", options.kv_bits, kCacheBitNames, "Bits of the cached keys and values");
  options.verdict_folder = verdict_folder_from_environment();
  command.add_option("--card", options.card, "Assume this GPU's features and limits, as in sm_86 or rtx3090");
  command.add_option("--route", options.forced_route, "Take this kernel route wherever it can serve, to measure it");
}

void add_engine_flags(CLI::App& command, EngineOptions& options) {
  add_backend_flags(command, options.device, options.backend);
  command.add_option("-c,--ctx-size", options.capacity.context, "Positions to make room for")
      ->check(CLI::Range(0, std::numeric_limits<int>::max()));
  command.add_option("--chunk-size", options.capacity.chunk_rows, "Prompt tokens in one pass; a multiple of 64");
  add_draft_flags(command, options.draft);
  options.warn = [](std::string_view message) { fmt::print(stderr, "warning: {}\n", message); };
}

void add_census_flag(CLI::App& command, EngineOptions& options, std::optional<Census>& census) {
  const auto enable = [&] {
    options.backend.timed = true;
    options.observer = std::bind_front(&Census::add, &census.emplace());
  };
  command.add_flag_callback("--census", enable, "List calls and time by operator, width and route; slows the steps");
}

void print_census(const std::optional<Census>& census) {
  if (census) fmt::print(stderr, "\n{}", census->table());
}

CLI::Option* add_model_argument(CLI::App& command, std::string& source) {
  return command.add_option("MODEL", source, "A GGUF file, a Hugging Face folder, or OWNER/REPO[:QUANT] on the hub");
}

void add_sampling_flags(CLI::App& command, SamplingOptions& flags) {
  const auto add = [&](const char* name, auto& value, const char* description) {
    command.add_option(name, value, description)->group("Sampling (by default the model's)");
  };
  add("--temperature,--temp", flags.temperature, "0 always takes the likeliest token");
  add("--top-k", flags.top_k, "Keep so many tokens; 0 keeps all");
  add("--top-p", flags.top_p, "Keep this much of the probability");
  add("--min-p", flags.min_p, "Keep tokens at least this fraction as likely as the best");
  add("--repeat-penalty", flags.repetition_penalty, "Scales the logits of tokens in the context; 1 is off");
  add("--presence-penalty", flags.presence_penalty, "Taken from the logits of tokens in the answer");
  add("--frequency-penalty", flags.frequency_penalty, "The same, for each time that they occur");
  add("--seed", flags.seed, "By default a random one");
}

std::string_view draft_name(DraftKind kind) {
  static constexpr std::array kNames = {"none", "ngram", "mtp", "dflash"};
  return kNames[static_cast<int>(kind)];
}

Engine start_engine(const Model& model, const EngineOptions& options) {
  Engine engine(model, options, progress_bar());
  const MemoryPlan& memory = engine.memory();
  const Limits& limits = engine.limits();
  fmt::print(stderr, "device: {}, on {}\n", engine.device().backend, engine.device().description);
  fmt::print(stderr,
             "memory: {:.2f} GB = {:.2f} weights + {:.2f} cache for {} tokens + {:.2f} state + {:.2f} workspace\n",
             gigabytes(memory.total_bytes()), gigabytes(memory.weight_bytes), gigabytes(memory.cache_bytes),
             options.capacity.serving ? limits.pages * kPageTokens : limits.context, gigabytes(memory.state_bytes),
             gigabytes(memory.workspace_bytes));
  if (options.capacity.serving) {
    fmt::print(stderr, "serving: {} requests at once, of up to {} tokens each; {} snapshots for the prefix cache\n",
               limits.spans, limits.context, limits.slots - limits.spans);
  }
  if (limits.host_slots > 0) {
    fmt::print(stderr, "host memory: {} more snapshots and {} tokens\n", limits.host_slots,
               limits.host_pages * kPageTokens);
  }
  if (const DraftShape& draft = engine.draft_shape(); draft.kind != DraftKind::kNone) {
    fmt::print(stderr, "drafts: {}, in blocks of up to {}\n", draft_name(draft.kind), draft.model_block_size());
  }
  return engine;
}

std::string read_text(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 1 << 16> block{};
  while (file.read(block.data(), block.size()).gcount() > 0) {
    text.append(block.data(), file.gcount());
    if (text.size() > kMaxTextBytes) throw InvalidInput("{}: a text may have at most {} bytes", path, kMaxTextBytes);
  }
  if (!file.eof()) throw InvalidInput("{}: {}", path, std::strerror(errno));
  if (text.find('\0') != std::string::npos) throw InvalidInput("{}: this is not UTF-8 text; save it as UTF-8", path);

  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  size_t kept = 0;
  for (size_t at = text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') text[kept++] = text[at] == '\r' ? '\n' : text[at];
  }
  text.resize(kept);
  return text;
}

}  // namespace nibble
