// The functions of nibble.hpp that concern a model and its sessions.
#include <algorithm>
#include <array>
#include <chrono>
#include <mutex>
#include <numeric>

#include "api/hub_options.h"
#include "api/options.h"
#include "api/start_engine.h"
#include "engine/evaluate.h"
#include "engine/generate.h"
#include "io/file.h"
#include "models/open.h"
#include "text/utf8_stream.h"

namespace nibble {
namespace {

// How soon a call that waits for its turn notices that it was cancelled.
constexpr std::chrono::milliseconds kPatience(20);

static_assert(static_cast<int>(Stop::kStopToken) == NIBBLE_STOP_TOKEN &&
              static_cast<int>(Stop::kMaxTokens) == NIBBLE_STOP_MAX_TOKENS &&
              static_cast<int>(Stop::kContextFull) == NIBBLE_STOP_CONTEXT_FULL &&
              static_cast<int>(Stop::kCancelled) == NIBBLE_STOP_CANCELLED);

}  // namespace

nibble_status status_of(const std::exception& error) {
  if (dynamic_cast<const InvalidInput*>(&error)) return NIBBLE_INVALID_INPUT;
  if (dynamic_cast<const OutOfMemory*>(&error) || dynamic_cast<const std::bad_alloc*>(&error))
    return NIBBLE_OUT_OF_MEMORY;
  return dynamic_cast<const DeviceError*>(&error) ? NIBBLE_DEVICE_ERROR : NIBBLE_FAILED;
}

std::string automatic_device() { return has_gpu() ? "cuda" : "cpu"; }

std::shared_ptr<const Model> open_model(const std::string& source, const Progress& progress) {
  Checkpoint checkpoint = open_checkpoint(source, hub_options_from_environment(), progress);
  return naming(source, [&] { return std::make_shared<const Model>(std::move(checkpoint)); });
}

int vocabulary_size(const Model& model) { return model.config().vocabulary; }

std::vector<int32_t> tokenize(const Model& model, std::string_view text) {
  return model.tokenizer().encode_document(text);
}

std::string detokenize(const Model& model, std::span<const int32_t> tokens) { return model.tokenizer().decode(tokens); }

std::vector<int32_t> chat_prompt(const Model& model, const std::vector<Message>& messages,
                                 std::optional<bool> thinking) {
  if (messages.empty()) throw InvalidInput("the conversation has no message to answer");
  std::vector<ChatMessage> turns;
  turns.reserve(messages.size());
  for (const auto& [role, content] : messages) {
    if (role != "system" && role != "user" && role != "assistant") {  // A template would print any other as it is.
      throw InvalidInput("a message's role is {:?}, but must be system, user or assistant", role.substr(0, 32));
    }
    turns.push_back({role, content});
  }
  const Tokenizer& tokenizer = model.tokenizer();
  return tokenizer.encode(model.chat_template().render_prompt(turns, thinking));
}

SamplingOptions complete_sampling(const Model& model, const SamplingOptions& options) {
  const Sampling all = resolve_sampling(options, model.default_sampling());
  return {all.temperature,       all.top_k, all.top_p, all.min_p, all.repetition_penalty, all.presence_penalty,
          all.frequency_penalty, all.seed};
}

std::string_view stop_name(nibble_stop stop) {
  static constexpr std::array kNames = {"stop_token", "max_tokens", "context_full", "cancelled"};
  return kNames.at(stop);
}

struct [[gnu::visibility("hidden")]] Session::State {
  State(std::shared_ptr<const Model> its_model, const SessionOptions& options, const Progress& progress)
      : model(std::move(its_model)),
        engine(start_engine(*model, engine_options(options, progress, &census), options.log, progress)),
        sequence(engine.start()) {}

  // A prompt that is resumed inside a page need not keep its bits.
  bool ends_with_whole_prompt_page() const { return !holds_answer && sequence.length() % kPageTokens == 0; }

  std::shared_ptr<const Model> model;
  Census census;
  Engine engine;
  Sequence sequence;
  bool holds_answer = false;  // Whether the sequence has gone on past a prompt.
  std::timed_mutex turn;
};

Session::Session(std::shared_ptr<const Model> model, const SessionOptions& options, const Progress& progress) {
  if (!model) throw InvalidInput("the model is null");
  state_ = std::make_unique<State>(std::move(model), options, progress);
}

Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

const std::shared_ptr<const Model>& Session::model() const { return state_->model; }
std::string Session::device() const { return state_->engine.device().backend; }
int Session::context() const { return state_->engine.limits().context; }
std::string_view Session::drafter() const { return draft_name(state_->engine.draft_shape().kind); }
int Session::draft_block_size() const { return state_->engine.draft_shape().model_block_size(); }

std::string Session::census() const {
  const std::lock_guard turn(state_->turn);
  return state_->census.table();
}

Answer Session::generate(std::span<const int32_t> prompt, const AnswerOptions& options) {
  const Tokenizer& tokenizer = state_->model->tokenizer();
  Request request{.prompt = {prompt.begin(), prompt.end()},
                  .sampling = resolve_sampling(options.sampling, state_->model->default_sampling()),
                  .max_tokens = options.max_tokens,
                  .cancelled = options.cancelled};
  if (!options.ignore_eos) request.stop_tokens.assign(tokenizer.stop_tokens().begin(), tokenizer.stop_tokens().end());
  std::string text;
  const auto say = [&](const std::string& piece) {
    text += piece;
    if (options.on_text && !piece.empty()) options.on_text(piece);
  };
  Utf8Stream stream;
  bool begun = false;
  request.on_token = [&](int32_t token) {
    begun = state_->holds_answer = true;
    if (options.ignore_eos || !tokenizer.is_stop(token)) say(stream.push(tokenizer.piece(token)));
  };

  std::unique_lock turn(state_->turn, std::defer_lock);
  while (!turn.try_lock_for(kPatience)) {
    if (options.cancelled && options.cancelled()) return {.seed = request.sampling.seed};
  }
  check_prompt(state_->engine, prompt);
  if (!state_->holds_answer && !state_->ends_with_whole_prompt_page()) state_->sequence.clear();
  Generation result;
  try {
    result = nibble::generate(state_->engine, state_->sequence, request);
  } catch (...) {
    if (begun) state_->sequence.clear();  // A callback may have thrown in the middle of a step.
    throw;
  }
  say(stream.finish());
  return {.text = std::move(text),
          .tokens = std::move(result.tokens),
          .stop = static_cast<nibble_stop>(result.stop),
          .seed = request.sampling.seed,
          .reused_tokens = result.reused_tokens,
          .prompt_tokens = result.prompt_tokens,
          .prompt_ms = result.prompt_ms,
          .decode_ms = std::accumulate(result.step_ms.begin(), result.step_ms.end(), 0.0),
          .draft_rounds = result.drafts.rounds,
          .drafted = std::move(result.drafts.drafted),
          .accepted = std::move(result.drafts.accepted)};
}

std::vector<float> Session::logits(std::span<const int32_t> tokens, int64_t rows, const Progress& progress) {
  Engine& engine = state_->engine;
  Sequence& sequence = state_->sequence;
  const int64_t count = std::ssize(tokens);
  check_prompt(engine, tokens);
  if (rows < 1 || rows > count) throw InvalidInput("rows is {}, but must be from 1 to the {} tokens", rows, count);
  if (rows > 1 && engine.limits().outputs < engine.limits().prompt_rows) {
    throw InvalidInput("{} rows of logits need a session with the option all_logits", rows);
  }
  std::unique_lock turn(state_->turn, std::defer_lock);
  while (!turn.try_lock_for(kPatience)) {
    if (progress) progress("waiting", 0, 1);
  }
  const int first = static_cast<int>(count - rows);
  if (!state_->ends_with_whole_prompt_page() || sequence.length() > first ||
      !std::ranges::equal(sequence.tokens(), tokens.first(sequence.length()))) {
    sequence.clear();
  }
  state_->holds_answer = false;
  std::vector<float> logits;
  logits.reserve(rows * engine.vocabulary());
  while (sequence.length() < count) {
    const std::vector<float> chunk = predict_chunk(engine, sequence, tokens, first);
    logits.insert(logits.end(), chunk.begin(), chunk.end());
    if (progress) progress("predicting", sequence.length(), count);
  }
  return logits;
}

}  // namespace nibble
