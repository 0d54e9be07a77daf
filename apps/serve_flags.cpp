#include "serve_flags.h"

#include <sstream>

#include "commands.h"
#include "core/error.h"
#include "core/strings.h"

namespace nibble {
namespace {

constexpr int kMost = std::numeric_limits<int>::max();

// Each of our flags, and what llama.cpp, Lucebox and NInfer call it.
constexpr std::pair<std::string_view, std::string_view> kSpellings[] = {
    {"--model", "-hf --hf-repo"},
    {"--alias", "--model-name --model-id"},
    {"--ctx-size", "--max-ctx --max-context"},
    {"--max-tokens", "--n-predict --default-max-tokens"},
    {"--parallel", "-np --max-concurrency"},
    {"--queue", "--max-pending-requests"},
    {"--chunk-size", "-ub --ubatch-size --chunk --prefill-chunk"},
    {"--kv-dtype", "-ctk -ctv --cache-type-k --cache-type-v"},
    {"--draft", "-md --model-draft --spec-draft-model"},
    {"--spec", "--spec-type"},
    {"--draft-tokens", "--spec-draft-n-max --draft-max"},
    {"--no-cache-prompt", "--no-prefix-reuse"},
    {"--prefix-cache-slots", "--prefill-cache-slots"},
    {"--cache-ram", "-cram --host-context-mib --host-kv-mib"},
    {"--reasoning-budget", "--think-max-tokens --default-thinking-budget"},
    {"--reasoning-preserve", "--preserve-thinking"},
    {"--device", "-dev --target-device"},
    {"--n-gpu-layers", "-ngl --gpu-layers"},
    {"--batch-size", "-b"},
    {"--flash-attn", "-fa"},
    {"--main-gpu", "-mg"}};

void add_access_flags(CLI::App& command, ServerOptions& options) {
  AccessOptions& access = options.access;
  command.option_defaults()->group("Access");
  command.add_option("--host", access.host, "The address to listen on; any but loopback needs a key")
      ->capture_default_str();
  command.add_option("--port", options.port, "0 takes any that is free")->capture_default_str();
  const auto add_list = [&](const char* name, std::vector<std::string>& values, const char* description) {
    const auto add = [&values](const std::vector<std::string>& given) {
      values.insert(values.end(), given.begin(), given.end());
    };
    return command.add_option_function<std::vector<std::string>>(name, add, description)
        ->delimiter(',')
        ->allow_extra_args(false)
        ->take_all();
  };
  add_list("--api-key", access.keys, "Ask clients for one of these keys")->envname("NIBBLE_API_KEY");
  const auto read_keys = [&access](const std::string& path) {
    std::istringstream lines(read_text(path));
    const size_t before = access.keys.size();
    for (std::string key; std::getline(lines >> std::ws, key);) access.keys.push_back(CLI::detail::trim(key));
    if (access.keys.size() == before) throw InvalidInput("{}: the file holds no key", path);
  };
  command.add_option_function<std::string>("--api-key-file", read_keys, "The same, from a file with one on each line");
  command.add_flag("--no-api-key", access.keyless, "Serve an address other than loopback without a key");
  add_list("--cors-origins", access.origins, "Let web pages of these origins call the server");
  command.add_flag_callback(
      "--cors", [&access] { access.origins.emplace_back("*"); }, "Let every web page call it");
  add_list("--allow-host", access.names, "Further names by which a server on loopback is reached, as through a proxy");
}

void add_capacity_flags(CLI::App& command, ServerOptions& options) {
  command.option_defaults()->group("Capacity (by default what the device holds)");
  command.add_option("--parallel", options.parallel, "Requests that run at once")
      ->transform(CLI::Transformer({{"-1", "0"}}).description(""));
  command.add_option("--queue", options.queue, "Requests that may wait beyond those")->capture_default_str();
  command.add_option("--kv-capacity", options.kv_capacity, "Positions for all requests and the prefix cache together")
      ->transform(CLI::Transformer({{"auto", "0"}}).description(""));
  command.add_option("--prefix-cache-slots", options.prefix_cache_slots,
                     "Snapshots that the prefix cache keeps on the device");
  const auto set_host_memory = [&options](int mebibytes) {
    if (mebibytes >= 0) options.cache_ram_bytes = int64_t{mebibytes} << 20;
  };
  command.add_option_function<int>("--cache-ram", set_host_memory, "MiB of host memory for the prefix cache");
  command.add_flag_callback(
      "--no-cache-prompt", [&options] { options.prefix_cache_slots = 0; }, "Turn the prefix cache off");
}

void add_thinking_flags(CLI::App& command, ServerOptions& options) {
  command.option_defaults()->group("Thinking (a request may say otherwise)");
  command.add_option("--chat-template-kwargs", options.template_variables, "Template variables, as JSON");
  const auto choose = [&options](const std::string& mode) {
    if (mode != "auto") options.thinking = mode == "on";
  };
  command.add_option_function<std::string>("--reasoning", choose, "Whether the model thinks before it answers")
      ->transform(CLI::IsMember({"auto", "on", "off"}, CLI::ignore_case));
  command.add_flag_callback(
      "--no-thinking", [&options] { options.thinking = false; }, "The same as --reasoning off");
  command
      .add_option("--reasoning-effort", options.reasoning_effort,
                  "How hard it thinks: none, minimal, low, medium, high, xhigh or max")
      ->transform([](const std::string& effort) { return lower_case(effort); });
  command
      .add_option("--reasoning-budget", options.reasoning_budget,
                  "Tokens after which its reasoning is closed; -1 for never")
      ->check(CLI::Range(-1, kMost));
  command.add_flag_function(
      "--reasoning-preserve,!--no-reasoning-preserve",
      [&options](int64_t count) { options.preserve_reasoning = count > 0; },
      "Keep earlier turns' reasoning in the prompt");
}

// They are left out of the help.
void add_foreign_flags(CLI::App& command, ServeFlags& flags) {
  command.option_defaults()->group("");
  command.add_option("--kv-dtype", flags.cache_type)
      ->transform(CLI::IsMember({"f16", "bf16", "q8_0", "int8", "fp8", "q4_0", "nvfp4", "k8v4"}, CLI::ignore_case));
  command.add_option("--spec", flags.speculation);
  command
      .add_option_function<int>("--draft-tokens",
                                [&flags](int drafts) { flags.server.session.draft_block_size = drafts + 1; })
      ->check(CLI::Range(1, kMost - 1));
  command.add_flag_callback("--greedy", [&flags] { flags.server.sampling.temperature = 0; });
  command.add_option("--reasoning-format")->check(CLI::IsMember({"auto", "deepseek"}));
  command.get_option("--seed")->transform([](const std::string& seed) { return seed == "-1" ? "" : seed; });
  command.get_option("--device")
      ->transform(
          CLI::Transformer({{"cuda0", "cuda"}, {"cuda:0", "cuda"}, {"0", "cuda"}, {"none", "cpu"}}, CLI::ignore_case)
              .description(""));

  const auto refuse = [](const std::string&) {
    throw InvalidInput("nibble reads only text; leave out --mmproj and --vision");
  };
  command.add_option("--mmproj")->each(refuse);
  command.add_flag("--vision")->each(refuse);

  const auto ignore = [&flags](CLI::Option* option, const char* name) {
    return option->each([&flags, name](const std::string&) { flags.ignored.append(" ").append(name); });
  };
  for (const char* name :
       {"--jinja", "--no-mmap", "--mlock", "--metrics", "--slots", "--no-cors", "--ddtree", "--lm-head-draft"}) {
    ignore(command.add_flag(name), name);
  }
  for (const char* name : {"--n-gpu-layers", "-t", "--batch-size", "--main-gpu", "--ddtree-budget", "--ctx-checkpoints",
                           "--slot-save-path", "--kv-cache-dir", "--log-prompts-dir", "--request-log-jsonl"}) {
    ignore(command.add_option(name), name);
  }
  ignore(command.add_option("--flash-attn"), "--flash-attn")->expected(0, 1);
}

}  // namespace

void add_serve_flags(CLI::App& command, ServeFlags& flags) {
  command.option_defaults()->take_last();  // Two spellings may stand for one flag, as -ctk and -ctv do.
  command
      .add_option("MODEL,-m,--model", flags.model,
                  "A GGUF file, a Hugging Face folder, or OWNER/REPO[:QUANT] on the hub")
      ->required()
      ->multi_option_policy(CLI::MultiOptionPolicy::Throw);
  command.add_option("-a,--alias", flags.server.model_name, "The name that /v1/models gives the model");
  command.add_option("-n,--max-tokens", flags.server.max_tokens, "The longest answer, unless a request names a limit")
      ->check(CLI::Range(-1, kMost));
  add_text_flag(command, "--chat-template-file", flags.template_file, "Use this Jinja template, not the model's");
  command.add_option("--drain-seconds", flags.server.drain_seconds, "How long running requests may take after SIGTERM")
      ->capture_default_str();
  add_session_flags(command, flags.server.session);
  add_sampling_flags(command, flags.server.sampling);
  add_access_flags(command, flags.server);
  add_capacity_flags(command, flags.server);
  add_thinking_flags(command, flags.server);
  add_foreign_flags(command, flags);
}

std::vector<std::string> respell_serve_flags(std::vector<std::string> arguments) {
  if (arguments.empty() || arguments.front() != "serve") return arguments;
  for (std::string& argument : arguments) {
    const std::string name = argument.substr(0, argument.find('='));
    for (const auto& [ours, theirs] : kSpellings) {
      if (std::ranges::count(CLI::detail::split(std::string(theirs), ' '), name) > 0)
        argument.replace(0, name.size(), ours);
    }
  }
  return arguments;
}

}  // namespace nibble
