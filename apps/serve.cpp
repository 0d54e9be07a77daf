#include <fmt/base.h>

#include <atomic>
#include <csignal>
#include <set>

#include "commands.h"
#include "core/error.h"
#include "core/strings.h"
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
void choose_speculation(const std::string& kinds, std::string& draft) {
  const bool has_drafter = !std::set<std::string>{"auto", "none", "ngram", "mtp"}.contains(lower_case(draft));
  if (kinds.empty() || has_drafter) return;
  const auto names = [&](const char* kind) { return kinds.find(kind) != std::string::npos; };
  if (names("dflash")) throw InvalidInput("--spec {} needs the drafter; name it with --draft", kinds);
  if (!names("mtp") && !names("ngram") && kinds != "none") {
    throw InvalidInput("--spec is {}, but must name mtp, dflash, ngram or none", kinds);
  }
  draft = names("mtp") ? "mtp" : names("ngram") ? "ngram" : "none";
}

// The nearest that the device has, and never a coarser one.
void choose_cache_type(const std::string& type, SessionOptions& session) {
  if (type.empty()) return;
  const bool on_gpu = (session.device == "auto" ? automatic_device() : session.device) == "cuda";
  session.kv_bits = on_gpu && !type.ends_with("16") ? 8 : 16;
  fmt::print(stderr, "cache: {} bits a value, for {}\n", session.kv_bits, type);
}

void start_serving(ServeFlags& flags) {
  ServerOptions& options = flags.server;
  if (!flags.ignored.empty()) fmt::print(stderr, "notice: these flags have no effect here:{}\n", flags.ignored);
  choose_speculation(flags.speculation, options.session.draft);
  choose_cache_type(flags.cache_type, options.session);
  if (flags.template_file) options.chat_template = read_text(*flags.template_file);
  options.on_ready = [](const std::string& url) {
    catch_stop_signals();
    fmt::print(stderr, "ready; the chat page is at {}/\n", url);
  };
  options.stop_requested = [] { return stop_requested.load(); };
  std::signal(SIGCHLD, SIG_DFL);  // A supervisor may have left it ignored.
  serve(flags.model, options, progress_bar());
}

}  // namespace

void add_serve_command(CLI::App& app) {
  const auto flags = std::make_shared<ServeFlags>();
  CLI::App& command = *app.add_subcommand("serve", "Serve a model through the APIs of OpenAI and Anthropic");
  add_serve_flags(command, *flags);
  command.callback([flags] { start_serving(*flags); });
}

}  // namespace nibble
