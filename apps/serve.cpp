#include <fmt/base.h>

#include <atomic>
#include <csignal>

#include "commands.h"
#include "core/error.h"
#include "serve_flags.h"

namespace nibble {
namespace {

std::atomic<bool> stop_requested = false;

// The first SIGTERM or Ctrl-C only asks to stop. A second of the same ends the process.
void catch_stop_signals() {
  struct sigaction action = {};
  action.sa_handler = [](int) { stop_requested = true; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

// Other servers take a list of kinds, beside the drafter's file.
void choose_speculation(const std::string& kinds, DraftOptions& draft) {
  if (kinds.empty() || draft.kind == DraftKind::kDFlash) return;
  const auto names = [&](const char* kind) { return kinds.find(kind) != std::string::npos; };
  if (names("dflash")) throw InvalidInput("--spec {} needs the drafter; name it with --draft", kinds);
  if (!names("mtp") && !names("ngram") && kinds != "none") {
    throw InvalidInput("--spec is {}, but must name mtp, dflash, ngram or none", kinds);
  }
  draft.kind = names("mtp") ? DraftKind::kMtp : names("ngram") ? DraftKind::kNgram : DraftKind::kNone;
}

// The nearest that the device has, and never a coarser one.
void choose_cache_type(const std::string& type, EngineOptions& engine) {
  if (type.empty()) return;
  const bool on_gpu = engine.device == Device::kCuda || (engine.device == Device::kAuto && has_gpu());
  engine.backend.kv_bits = on_gpu && !type.ends_with("16") ? 8 : 16;
  fmt::print(stderr, "cache: {} bits a value, for {}\n", engine.backend.kv_bits, type);
}

std::string name_of(std::string source) {
  source.erase(source.find_last_not_of('/') + 1).erase(0, source.rfind('/') + 1);
  return source.ends_with(".gguf") ? source.substr(0, source.rfind('.')) : source;
}

server::ServerOptions server_options(const ServeFlags& flags, const Model& model) {
  server::ServerOptions options = flags.server;
  options.model_path = flags.model;
  if (options.model_name.empty()) options.model_name = name_of(flags.model);
  options.drafter = flags.engine.draft.kind ? draft_name(*flags.engine.draft.kind) : "auto";
  options.seed = flags.sampling.seed;
  options.sampling = options.sampling_without_thinking = resolve_sampling(flags.sampling, model.default_sampling());
  if (model.config().architecture == "qwen35") {  // Its files hold only the values for thinking.
    constexpr Sampling kPublished = {.temperature = 0.7F, .top_k = 20, .top_p = 0.8F, .presence_penalty = 1.5F};
    options.sampling_without_thinking = resolve_sampling(flags.sampling, kPublished);
  }
  options.log = [](const std::string& line) { std::fputs((line + "\n").c_str(), stderr); };
  return options;
}

void serve(ServeFlags& flags) {
  if (!flags.ignored.empty()) fmt::print(stderr, "notice: these flags have no effect here:{}\n", flags.ignored);
  choose_speculation(flags.speculation, flags.engine.draft);
  choose_cache_type(flags.cache_type, flags.engine);
  const server::Access checked_before_any_download(flags.server.access);
  const auto model = open_model(flags.model, progress_bar());
  const Tokenizer& tokenizer = model->tokenizer();
  Vocabulary vocabulary = read_vocabulary(model->checkpoint().metadata);
  vocabulary.pad(model->config().vocabulary);
  if (flags.template_file) vocabulary.chat_template = read_text(*flags.template_file);
  if (flags.template_file && vocabulary.chat_template.empty()) throw InvalidInput("{} is empty", *flags.template_file);

  server::Server server(std::exchange(vocabulary, {}), tokenizer, server_options(flags, *model));
  fmt::print(stderr, "listening on {}\n", server.url());
  const std::unique_ptr<Service> service = make_scheduler(start_engine(*model, flags.engine), flags.scheduler);
  catch_stop_signals();
  std::signal(SIGCHLD, SIG_DFL);  // If a supervisor ignores it, the verdicts of grammars' trials are lost.
  fmt::print(stderr, "ready; the chat page is at {}/\n", server.url());
  server.run(*service, [] { return stop_requested.load(); });
}

}  // namespace

void add_serve_command(CLI::App& app) {
  const auto flags = std::make_shared<ServeFlags>();
  CLI::App& command = *app.add_subcommand("serve", "Serve a model through the APIs of OpenAI and Anthropic");
  add_serve_flags(command, *flags);
  command.callback([flags] { serve(*flags); });
}

}  // namespace nibble
