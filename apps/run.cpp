#include <fmt/base.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "commands.h"
#include "core/error.h"
#include "flags.h"

namespace nibble {
namespace {

using Json = nlohmann::ordered_json;

struct RunFlags {
  std::string model;
  std::optional<std::string> prompt;
  std::optional<std::string> prompt_file;
  std::optional<std::string> system;
  bool raw = false;
  bool no_thinking = false;
  bool json = false;
  AnswerOptions answer;
  SessionOptions session;
};

// While one lives, the first Ctrl-C only asks to stop.
class Interruption {
 public:
  Interruption() {
    requested_ = 0;
    struct sigaction action = {};
    action.sa_handler = [](int) { requested_ = 1; };
    action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
    sigaction(SIGINT, &action, &previous_);
  }
  ~Interruption() { sigaction(SIGINT, &previous_, nullptr); }

  static bool requested() { return requested_ != 0; }

 private:
  static inline volatile std::sig_atomic_t requested_ = 0;
  struct sigaction previous_ = {};
};

double per_second(int64_t tokens, double ms) { return ms > 0 ? 1000.0 * static_cast<double>(tokens) / ms : 0; }

int sum(const std::vector<int>& counts) { return std::accumulate(counts.begin(), counts.end(), 0); }

// Answers prompts, one after another, on standard output.
class Speaker {
 public:
  Speaker(const std::shared_ptr<const Model>& model, const RunFlags& flags)
      : json_(flags.json),
        census_(flags.session.census),
        options_(flags.answer),
        session_(model, flags.session, progress_bar()) {
    options_.cancelled = Interruption::requested;
    if (!json_) options_.on_text = print;
  }

  std::string answer(const std::vector<int32_t>& prompt) {
    const Interruption interruption;
    const Answer answer = session_.generate(prompt, options_);
    report(prompt, answer);
    return answer.text;
  }

  void print_census() const {
    if (census_) fmt::print(stderr, "\n{}", session_.census());
  }

 private:
  static void print(const std::string& text) {
    fmt::print("{}", text);
    if (std::fflush(stdout) != 0) throw Error("cannot write to standard output");
  }

  void report(const std::vector<int32_t>& prompt, const Answer& answer) const {
    const double prompt_rate = per_second(answer.prompt_tokens, answer.prompt_ms);
    const double decode_rate = per_second(std::ssize(answer.tokens) - 1, answer.decode_ms);
    const int rounds = answer.draft_rounds;
    const double tokens_per_round = rounds > 0 ? 1 + static_cast<double>(sum(answer.accepted)) / rounds : 0;
    const int block_size = std::max(session_.draft_block_size(), static_cast<int>(answer.drafted.size()) + 1);
    if (json_) {
      const Json timings = {{"cache_n", answer.reused_tokens},         {"prompt_n", answer.prompt_tokens},
                            {"prompt_ms", answer.prompt_ms},           {"prompt_per_second", prompt_rate},
                            {"predicted_n", answer.tokens.size()},     {"predicted_ms", answer.decode_ms},
                            {"predicted_per_second", decode_rate},     {"draft_n", sum(answer.drafted)},
                            {"draft_n_accepted", sum(answer.accepted)}};
      const Json speculation = {{"drafter", session_.drafter()},
                                {"block_size", block_size},
                                {"rounds", rounds},
                                {"tokens_per_round", tokens_per_round},
                                {"drafted_by_position", answer.drafted},
                                {"accepted_by_position", answer.accepted}};
      print(Json{{"text", answer.text},
                 {"prompt_ids", prompt},
                 {"token_ids", answer.tokens},
                 {"stop", stop_name(answer.stop)},
                 {"seed", answer.seed},
                 {"timings", timings},
                 {"speculation", speculation}}
                .dump());
    }
    print("\n");
    fmt::print(stderr, "prompt: {} tokens at {:.1f} tok/s, {} reused; answer: {} tokens at {:.1f} tok/s, {}; seed {}\n",
               answer.prompt_tokens, prompt_rate, answer.reused_tokens, answer.tokens.size(), decode_rate,
               stop_name(answer.stop), answer.seed);
    if (rounds == 0) return;
    fmt::print(stderr, "drafts: {} rounds of {:.2f} tokens at block size {}; accepted by position:", rounds,
               tokens_per_round, block_size);
    for (size_t at = 0; at < answer.drafted.size(); ++at)
      fmt::print(stderr, " {}/{}", answer.accepted[at], answer.drafted[at]);
    fmt::print(stderr, "\n");
  }

  bool json_;
  bool census_;
  AnswerOptions options_;
  Session session_;
};

// The messages so far, and the prompt that they make.
class Conversation {
 public:
  Conversation(const Model& model, const RunFlags& flags) : model_(model) {
    if (flags.no_thinking) thinking_ = false;
    if (flags.system) messages_.push_back({"system", *flags.system});
    Conversation(*this).ask("Hello");  // If the template is missing or refuses, that shows before the weights load.
  }

  std::vector<int32_t> ask(const std::string& question) {
    messages_.push_back({"user", question});
    return chat_prompt(model_, messages_, thinking_);
  }
  void record_answer(const std::string& text) { messages_.push_back({"assistant", text}); }

 private:
  const Model& model_;
  std::optional<bool> thinking_;
  std::vector<Message> messages_;
};

void answer_once(const std::shared_ptr<const Model>& model, const RunFlags& flags, const std::string& text) {
  const std::vector<int32_t> prompt = flags.raw ? tokenize(*model, text) : Conversation(*model, flags).ask(text);
  Speaker speaker(model, flags);
  speaker.answer(prompt);
  speaker.print_census();
}

void chat(const std::shared_ptr<const Model>& model, const RunFlags& flags) {
  Conversation conversation(*model, flags);
  Speaker speaker(model, flags);
  const bool typed = isatty(STDIN_FILENO) != 0;
  if (typed) fmt::print(stderr, "Ctrl-C stops an answer, and Ctrl-D ends the chat.\n");
  for (std::string line;;) {
    if (typed) fmt::print(stderr, "\n> ");
    if (!std::getline(std::cin, line)) return speaker.print_census();
    if (line.ends_with('\r')) line.pop_back();
    if (!line.empty()) conversation.record_answer(speaker.answer(conversation.ask(line)));
  }
}

std::string read_prompt(const std::string& path) {
  std::string text = read_text(path);
  if (text.ends_with('\n')) text.pop_back();  // Editors add it.
  return text;
}

void run(RunFlags& flags) {
  const std::optional<std::string> prompt = flags.prompt_file ? read_prompt(*flags.prompt_file) : flags.prompt;
  if (flags.raw && !prompt) throw InvalidInput("--raw needs a text to continue; give -p or --file");
  const auto model = open_model(flags.model, progress_bar());
  flags.answer.sampling = complete_sampling(*model, flags.answer.sampling);  // One seed for a whole chat.
  prompt ? answer_once(model, flags, *prompt) : chat(model, flags);
  if (prompt && Interruption::requested()) throw CLI::RuntimeError(128 + SIGINT);
}

}  // namespace

void add_run_command(CLI::App& app) {
  const auto flags = std::make_shared<RunFlags>();
  CLI::App& command = *app.add_subcommand("run", "Answer a prompt, or chat");
  add_model_argument(command, flags->model)->required();
  CLI::Option* prompt = add_text_flag(command, "-p,--prompt", flags->prompt, "Answer this and exit");
  add_text_flag(command, "-f,--file", flags->prompt_file, "Take the prompt from a file")->excludes(prompt);
  CLI::Option* raw = command.add_flag("--raw", flags->raw, "Continue the prompt as it is, without the chat template");
  add_text_flag(command, "--system", flags->system, "The system prompt")->excludes(raw);
  command.add_flag("--no-thinking", flags->no_thinking, "Ask a reasoning model to answer at once")->excludes(raw);
  command
      .add_option("-n,--max-tokens", flags->answer.max_tokens, "The longest answer; by default what the context holds")
      ->check(CLI::Range(1, std::numeric_limits<int>::max()));
  command.add_flag("--ignore-eos", flags->answer.ignore_eos, "Go on past the tokens that end an answer");
  command.add_flag("--json", flags->json, "Print each answer as one line of JSON, with token ids and timings");
  add_session_flags(command, flags->session);
  add_census_flag(command, flags->session);
  add_sampling_flags(command, flags->answer.sampling);
  command.callback([flags] { run(*flags); });
}

}  // namespace nibble
