#include "api/options.h"

#include <fmt/ranges.h>

#include <array>
#include <functional>
#include <random>

#include "api/hub_options.h"
#include "core/strings.h"
#include "engine/generate.h"
#include "io/file.h"
#include "models/open.h"

namespace nibble {
namespace {

constexpr int kMaxThreads = 1024;

template <typename T>
T choose(std::string_view option, const std::string& name, const std::map<std::string, T>& choices) {
  if (const auto found = choices.find(lower_case(name)); found != choices.end()) return found->second;
  std::vector<std::string_view> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.push_back(choice.first);
  throw InvalidInput("{} is {:?}, but must be one of {}", option, name, fmt::join(names, ", "));
}

// `source` is auto, none, ngram, mtp, or a drafter to open.
void choose_drafter(const std::string& source, DraftOptions& options, const Progress& progress) {
  using enum DraftKind;
  const std::map<std::string, std::optional<DraftKind>> names = {
      {"auto", {}}, {"none", kNone}, {"ngram", kNgram}, {"mtp", kMtp}};
  if (const auto named = names.find(lower_case(source)); named != names.end()) {
    options.kind = named->second;
    return;
  }
  options.kind = kDFlash;
  options.drafter = naming("draft takes auto, none, ngram, mtp or a drafter", [&] {
    return std::make_shared<const Checkpoint>(open_checkpoint(source, hub_options_from_environment(), progress));
  });
  naming(source, [&] { read_config(*options.drafter); });
}

}  // namespace

std::string_view draft_name(DraftKind kind) {
  static constexpr std::array kNames = {"none", "ngram", "mtp", "dflash"};
  return kNames[static_cast<int>(kind)];
}

Device device_named(const std::string& name) { return choose("device", name, kDeviceNames); }

EngineOptions engine_options(const SessionOptions& options, const Progress& progress, Census* census) {
  if (options.threads < 0 || options.threads > kMaxThreads) {
    throw InvalidInput("threads is {}, but must be from 1 to {}, or 0 for every core", options.threads, kMaxThreads);
  }
  check_block_size(options.draft_block_size);
  EngineOptions engine{
      .device = device_named(options.device),
      .backend = {.threads = options.threads,
                  .forced_route = options.route,
                  .card = options.card,
                  .verdict_folder = verdict_folder_from_environment()},
      .capacity = {.context = options.context, .chunk_rows = options.chunk_size, .scores_prompts = options.all_logits},
      .draft = {.block_size = options.draft_block_size, .fixed = options.draft_fixed}};
  if (const int bits = options.activation_bits; bits != 0) {
    engine.backend.activations = choose(
        "activation_bits", std::to_string(bits),
        std::map<std::string, Activations>{{"16", Activations::k16}, {"8", Activations::k8}, {"4", Activations::k4}});
  }
  if (options.kv_bits != 0)
    engine.backend.kv_bits =
        choose("kv_bits", std::to_string(options.kv_bits), std::map<std::string, int>{{"16", 16}, {"8", 8}});
  if (options.census && census != nullptr) {
    engine.backend.timed = true;
    engine.observer = std::bind_front(&Census::add, census);
  }
  if (options.log)
    engine.warn = [log = options.log](std::string_view message) { log(fmt::format("warning: {}", message)); };
  choose_drafter(options.draft, engine.draft, progress);
  return engine;
}

Sampling resolve_sampling(const SamplingOptions& options, const Sampling& usual) {
  const Sampling sampling{.temperature = options.temperature.value_or(usual.temperature),
                          .top_k = options.top_k.value_or(usual.top_k),
                          .top_p = options.top_p.value_or(usual.top_p),
                          .min_p = options.min_p.value_or(usual.min_p),
                          .repetition_penalty = options.repetition_penalty.value_or(usual.repetition_penalty),
                          .presence_penalty = options.presence_penalty.value_or(usual.presence_penalty),
                          .frequency_penalty = options.frequency_penalty.value_or(usual.frequency_penalty),
                          .seed = options.seed ? *options.seed : std::random_device()()};
  check_sampling(sampling);
  return sampling;
}

}  // namespace nibble
