// The real server in front of a model that says what a test tells it to, with a token for each byte.
//
// scripted_server FOLDER reads settings.json and template.jinja there, and prints its URL. Each job follows the
// script.json that is there when it is submitted, or its part "then" if the prompt holds its text "after".
// It gets a line in jobs.jsonl.
#include <fmt/base.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <deque>
#include <fstream>
#include <map>
#include <mutex>
#include <thread>

#include "io/file.h"
#include "io/json.h"
#include "server/server.h"

namespace nibble {
namespace {

using nlohmann::json;

constexpr int kSlots = 3;
constexpr int kVocabulary = 288;

Vocabulary byte_vocabulary(const std::string& template_path) {
  Vocabulary vocabulary{.pre_tokenizer = named_pre_tokenizer("qwen2")};
  for (int byte = 0; byte < 256; ++byte) vocabulary.tokens.push_back(to_byte_alphabet(std::string(1, byte)));
  vocabulary.types.resize(256, TokenType::kNormal);
  for (const std::string_view token :
       {"<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"}) {
    vocabulary.tokens.emplace_back(token);
    vocabulary.types.push_back(token.starts_with("<|") ? TokenType::kControl : TokenType::kUserDefined);
  }
  vocabulary.pad(kVocabulary);
  vocabulary.chat_template = map_file(template_path).text();
  return vocabulary;
}

// Drafts the script in blocks, and verifies them as a scheduler would. A token that a mask forbids is skipped.
class Performance {
 public:
  Performance(Job job, json script, const Tokenizer& tokenizer, int context)
      : job_(std::move(job)),
        script_(std::move(script)),
        end_token_(tokenizer.stop_tokens().front()),
        context_(context) {
    const bool later = script_.contains("after") &&
                       tokenizer.decode(job_.prompt).find(script_["after"].get<std::string>()) != std::string::npos;
    for (const json& part : script_[later ? "then" : "say"]) {
      for (const int32_t token :
           part.is_string() ? tokenizer.encode(part.get<std::string>()) : std::vector<int>{part}) {
        wanted_.push_back(token);
      }
    }
  }

  void run(const std::stop_token& stop, std::atomic<bool>& healthy) {
    try {
      const Finish finish = perform(stop);
      if (script_.value("fault", false)) healthy = false;
      job_.listener->on_finish(healthy ? finish : Finish::kFailed, progress_, "a scripted fault");
    } catch (const std::exception& error) {
      job_.listener->on_finish(Finish::kFailed, progress_, error.what());
    }
  }

 private:
  bool pause(const char* name, const std::stop_token& stop) const {
    for (int ms = script_.value(name, 0); ms > 0 && !stop.stop_requested(); --ms) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return !stop.stop_requested();
  }

  Finish perform(const std::stop_token& stop) {
    if (!pause("queue_ms", stop)) return Finish::kCancelled;
    progress_.processed_tokens = progress_.cached_tokens = script_.value("cached", 0);
    job_.listener->on_progress(progress_);
    while (is_file(script_.value("gate", "")) && !stop.stop_requested())
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (!pause("prompt_ms", stop)) return Finish::kCancelled;
    progress_.processed_tokens = static_cast<int>(job_.prompt.size());
    progress_.prompt_ms = 50;
    while (job_.max_tokens > 0) {
      if (const std::optional<Finish> finish = speak(choose_block())) return *finish;
      job_.listener->on_progress(progress_);
      if (!pause("step_ms", stop)) return Finish::kCancelled;
    }
    return Finish::kMaxTokens;
  }

  std::vector<int32_t> choose_block() {
    std::vector<int32_t> block(script_.value("block", 1));
    for (int32_t& token : block) token = choose();
    if (block.size() > 1) {
      ++progress_.draft_rounds;
      progress_.drafted_tokens += static_cast<int>(block.size());
      progress_.accepted_tokens += static_cast<int>(block.size()) - 1;
    }
    if (!job_.steering) return block;
    job_.steering->rewind(static_cast<int>(block.size()));
    for (const int32_t token : block) advance(token);
    return block;
  }

  int32_t choose() {
    std::vector<uint32_t> mask(kVocabulary / 32);
    const Steering::Rule rule = job_.steering ? job_.steering->next(mask) : Steering::Rule();
    if (rule.kind != Steering::Rule::kFree && position_ < free_until_) throw Error("a free position was restricted");
    if (job_.steering) free_until_ = std::max(free_until_, position_ + job_.steering->free_positions());
    ++position_;
    const auto allowed = [&](int32_t token) {
      return rule.kind != Steering::Rule::kMasked || (mask[token / 32] >> token % 32 & 1) != 0;
    };
    while (!wanted_.empty() && !allowed(wanted_.front())) wanted_.pop_front();
    int32_t token = rule.kind == Steering::Rule::kForced ? rule.token : wanted_.empty() ? end_token_ : wanted_.front();
    if (!wanted_.empty() && wanted_.front() == token) wanted_.pop_front();
    if (!allowed(token)) throw Error("the script ends where the grammar does not");
    advance(token);
    return token;
  }

  void advance(int32_t token) const {
    if (job_.steering && !job_.steering->advance(token)) throw Error("the steering refuses token {}", token);
  }

  std::optional<Finish> speak(const std::vector<int32_t>& block) {
    for (const int32_t token : block) {
      std::vector<ScoredToken> likeliest(job_.likeliest);
      for (int rank = 0; rank < job_.likeliest; ++rank) likeliest[rank] = {token + rank, -0.5F - rank};
      progress_.decode_ms = 10.0 * progress_.generated_tokens++;
      if (!job_.listener->on_token({token, -0.5F}, likeliest)) return Finish::kListener;
      if (std::ranges::count(job_.stop_tokens, token) > 0) return Finish::kStopToken;
      if (progress_.generated_tokens == job_.max_tokens) return Finish::kMaxTokens;
      if (progress_.processed_tokens + progress_.generated_tokens > context_) return Finish::kContextFull;
    }
    return std::nullopt;
  }

  Job job_;
  json script_;
  int32_t end_token_;
  int context_;
  std::deque<int32_t> wanted_;
  JobProgress progress_;
  int64_t position_ = 0;
  int64_t free_until_ = 0;  // As the steering has promised.
};

class ScriptedService final : public Service {
 public:
  ScriptedService(std::string folder, Tokenizer tokenizer, int context)
      : folder_(std::move(folder)), tokenizer_(std::move(tokenizer)), context_(context) {}

  ServiceLimits limits() const override { return {context_, kSlots, kVocabulary, true}; }
  ServiceStatistics statistics() const override { return {.running_jobs = running_, .accepted_by_position = {5, 2}}; }
  bool healthy() const override { return healthy_; }

  JobId submit(Job job) override {
    const std::lock_guard lock(mutex_);
    if (running_ == kSlots) throw QueueFull("the queue is full");
    const Sampling& sampling = job.sampling;
    std::ofstream(folder_ + "/jobs.jsonl", std::ios::app) << json{{"prompt", job.prompt},
                                                                  {"turn_ends", job.turn_ends},
                                                                  {"use_cache", job.use_cache},
                                                                  {"temperature", sampling.temperature},
                                                                  {"top_k", sampling.top_k},
                                                                  {"repetition_penalty", sampling.repetition_penalty},
                                                                  {"repetition_from", sampling.repetition_from},
                                                                  {"seed", sampling.seed}}
                                                          << '\n';
    Performance performance(std::move(job), read_json_object(folder_ + "/script.json"), tokenizer_, context_);
    ++running_;
    threads_[++last_id_] = std::jthread([this, performance](const std::stop_token& stop) mutable {
      performance.run(stop, healthy_);
      --running_;
    });
    return last_id_;
  }

  void cancel(JobId job) override {
    const std::lock_guard lock(mutex_);
    threads_.erase(job);
  }

 private:
  std::string folder_;
  Tokenizer tokenizer_;
  int context_;
  std::atomic<int> running_ = 0;
  std::atomic<bool> healthy_ = true;
  std::mutex mutex_;
  JobId last_id_ = 0;
  std::map<JobId, std::jthread> threads_;
};

std::atomic<bool> terminated = false;

void serve_script(const std::string& folder) {
  const json settings = read_json_object(folder + "/settings.json");
  const auto strings = [&](const char* name) { return settings.value(name, std::vector<std::string>()); };
  const Vocabulary vocabulary = byte_vocabulary(folder + "/template.jinja");
  const Tokenizer tokenizer(vocabulary);
  server::Server server(vocabulary, tokenizer,
                        {.access = {.keys = strings("keys"), .origins = strings("origins"), .names = strings("names")},
                         .port = 0,
                         .model_name = "scripted",
                         .sampling = {.temperature = 1},
                         .sampling_without_thinking = {.temperature = 0.5F},
                         .keep_alive_ms = settings.value("keep_alive_ms", 5000),
                         .drain_seconds = settings.value("drain_seconds", 30),
                         .log = [](const std::string& line) { fmt::print(stderr, "{}\n", line); }});
  std::signal(SIGTERM, [](int) { terminated = true; });
  fmt::print(stderr, "listening on {}\n", server.url());
  while (is_file(folder + "/loading")) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  ScriptedService service(folder, tokenizer, settings.value("context", 20000));
  server.run(service, [] { return terminated.load(); });
}

}  // namespace
}  // namespace nibble

int main(int count, char** arguments) {
  try {
    nibble::serve_script(count > 1 ? arguments[1] : ".");
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
