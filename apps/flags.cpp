#include "flags.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <limits>

#include "core/error.h"

namespace nibble {
namespace {

constexpr size_t kMaxTextBytes = size_t{256} << 20;

}  // namespace

CLI::Option* add_text_flag(CLI::App& command, const std::string& name, std::optional<std::string>& text,
                           const std::string& description) {
  return command.add_option_function<std::string>(
      name, [&text](const std::string& given) { text = given; }, description);
}

CLI::Option* add_device_flag(CLI::App& command, const std::string& name, std::string& device,
                             const std::string& description) {
  return command.add_option(name, device, description)
      ->transform(CLI::IsMember({"auto", "cpu", "cuda", "reference"}, CLI::ignore_case));
}

void add_backend_flags(CLI::App& command, SessionOptions& options) {
  add_device_flag(command, "--device", options.device, "The back end; auto takes the GPU if there is one");
  command.add_option("--threads", options.threads, "CPU threads; by default one for each core");
  const auto set_activations = [&options](const std::string& bits) {
    options.activation_bits = bits == "auto" ? 0 : std::stoi(bits);
  };
  command
      .add_option_function<std::string>("--activations", set_activations,
                                        "Bits of the activations in a prompt's matrix products")
      ->transform(CLI::IsMember({"16", "4", "8", "auto"}, CLI::ignore_case));
  command.add_option("--kv-bits", options.kv_bits, "Bits of the cached keys and values")->check(CLI::IsMember({16, 8}));
  command.add_option("--card", options.card, "Assume this GPU's features and limits, as in sm_86 or rtx3090");
  command.add_option("--route", options.route, "Take this kernel route wherever it can serve, to measure it");
}

void add_session_flags(CLI::App& command, SessionOptions& options) {
  add_backend_flags(command, options);
  command.add_option("-c,--ctx-size", options.context, "Positions to make room for")
      ->check(CLI::Range(0, std::numeric_limits<int>::max()));
  command.add_option("--chunk-size", options.chunk_size, "Prompt tokens in one pass; a multiple of 64");
  command.add_option("--draft", options.draft,
                     "What drafts tokens: auto, none, ngram, mtp, or a DFlash drafter's file, folder or hub name");
  command.add_option("--draft-block-size", options.draft_block_size, "The most tokens that a round verifies");
  command.add_flag("--draft-fixed", options.draft_fixed, "Verify every draft, whether or not that pays");
  options.log = [](const std::string& line) { std::fputs((line + "\n").c_str(), stderr); };
}

void add_census_flag(CLI::App& command, SessionOptions& options) {
  command.add_flag("--census", options.census, "List calls and time by operator, width and route; slows the steps");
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
