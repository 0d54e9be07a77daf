// nibble.h, in terms of nibble.hpp.
#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/config.h"
#include "core/error.h"
#include "models/model.h"
#include "nibble/nibble.hpp"

struct nibble_model {
  std::shared_ptr<const nibble::Model> model;
};

struct nibble_session {
  nibble::Session session;
};

namespace {

using nibble::InvalidInput;

thread_local std::string last_error;

struct Cancelled : std::runtime_error {
  Cancelled() : std::runtime_error("cancelled") {}
};

template <typename Work>
nibble_status guarded(const Work& work) {
  try {
    work();
    return NIBBLE_OK;
  } catch (const std::exception& error) {
    last_error = error.what();
    return dynamic_cast<const Cancelled*>(&error) ? NIBBLE_CANCELLED : nibble::status_of(error);
  } catch (...) {
    last_error = "a callback threw an exception";
    return NIBBLE_FAILED;
  }
}

template <typename T>
T* required(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw InvalidInput("{} is null", name);
  return pointer;
}

template <typename T>
std::span<const T> items(const T* data, size_t count, std::string_view name) {
  return {count > 0 ? required(data, name) : data, count};
}

const nibble::Model& unwrap(const nibble_model* model) { return *required(model, "model")->model; }

nibble::Progress unwrap(const nibble_progress* progress) {
  if (progress == nullptr || progress->report == nullptr) return {};
  return [progress](std::string_view task, int64_t done, int64_t total) {
    if (!progress->report(progress->user, std::string(task).c_str(), done, total)) throw Cancelled();
  };
}

nibble::SessionOptions unwrap(const nibble_session_options* options) {
  if (options == nullptr) return {};
  return {.device = options->device ? options->device : "auto",
          .threads = options->threads,
          .context = options->context,
          .chunk_size = options->chunk_size,
          .activation_bits = options->activation_bits,
          .kv_bits = options->kv_bits,
          .draft = options->draft ? options->draft : "auto",
          .draft_block_size = options->draft_block_size,
          .all_logits = options->all_logits};
}

nibble::AnswerOptions unwrap(const nibble_answer_options* options) {
  if (options == nullptr) return {};
  nibble::AnswerOptions result{.sampling = {.temperature = options->temperature,
                                            .top_k = options->top_k,
                                            .top_p = options->top_p,
                                            .min_p = options->min_p,
                                            .repetition_penalty = options->repetition_penalty,
                                            .presence_penalty = options->presence_penalty,
                                            .frequency_penalty = options->frequency_penalty},
                               .max_tokens = options->max_tokens,
                               .ignore_eos = options->ignore_eos};
  if (options->seed >= 0) result.sampling.seed = options->seed;
  if (options->on_text) {
    result.on_text = [options](const std::string& text) { options->on_text(options->user, text.c_str(), text.size()); };
  }
  if (options->cancelled) result.cancelled = [options] { return options->cancelled(options->user); };
  return result;
}

template <typename Value, typename Field>
std::optional<Value> unless_zero(Field field) {
  return field ? std::optional<Value>(field) : std::nullopt;
}

nibble::QuantizeJob unwrap(const nibble_quantize_job* job) {
  required(job, "job");
  return {.source = required(job->source, "source"),
          .output = required(job->output, "output"),
          .type = unless_zero<std::string>(job->type),
          .bits = unless_zero<double>(job->bits),
          .calibration_text = unless_zero<std::string>(job->calibration_text),
          .calibrate = job->calibrate,
          .calibration_tokens = unless_zero<int>(job->calibration_tokens),
          .device = job->device ? job->device : "auto",
          .work_folder = unless_zero<std::string>(job->work_folder),
          .split_bytes = job->split_bytes};
}

// A copy that the caller frees, with a zero after it.
template <typename Result, typename Items>
Result hand_over(const Items& values) {
  using Item = typename Items::value_type;
  auto* data = static_cast<Item*>(std::calloc(values.size() + 1, sizeof(Item)));
  if (data == nullptr) throw std::bad_alloc();
  std::ranges::copy(values, data);
  return {data, values.size()};
}

}  // namespace

const char* nibble_version() { return NIBBLE_VERSION; }
const char* nibble_last_error() { return last_error.c_str(); }

nibble_status nibble_model_open(const char* source, const nibble_progress* progress, nibble_model** model) {
  return guarded([&] {
    required(model, "model");
    *model = new nibble_model{nibble::open_model(required(source, "source"), unwrap(progress))};
  });
}

void nibble_model_close(nibble_model* model) { delete model; }
int32_t nibble_vocabulary_size(const nibble_model* model) { return model ? nibble::vocabulary_size(*model->model) : 0; }

nibble_status nibble_tokenize(const nibble_model* model, const char* text, size_t size, nibble_tokens* tokens) {
  return guarded([&] {
    required(tokens, "tokens");
    *tokens = hand_over<nibble_tokens>(nibble::tokenize(unwrap(model), {items(text, size, "text").data(), size}));
  });
}

nibble_status nibble_detokenize(const nibble_model* model, const int32_t* tokens, size_t count, nibble_text* text) {
  return guarded([&] {
    required(text, "text");
    *text = hand_over<nibble_text>(nibble::detokenize(unwrap(model), items(tokens, count, "tokens")));
  });
}

nibble_status nibble_chat_prompt(const nibble_model* model, const nibble_message* messages, size_t count,
                                 nibble_thinking thinking, nibble_tokens* prompt) {
  return guarded([&] {
    required(prompt, "prompt");
    std::vector<nibble::Message> conversation;
    for (const auto& [role, content] : items(messages, count, "messages")) {
      conversation.push_back({required(role, "a message's role"), required(content, "a message's content")});
    }
    std::optional<bool> thinks;
    if (thinking != NIBBLE_THINKING_DEFAULT) thinks = thinking == NIBBLE_THINKING_ON;
    *prompt = hand_over<nibble_tokens>(nibble::chat_prompt(unwrap(model), conversation, thinks));
  });
}

nibble_status nibble_session_open(const nibble_model* model, const nibble_session_options* options,
                                  const nibble_progress* progress, nibble_session** session) {
  return guarded([&] {
    required(session, "session");
    *session = new nibble_session{nibble::Session(required(model, "model")->model, unwrap(options), unwrap(progress))};
  });
}

void nibble_session_close(nibble_session* session) { delete session; }
int32_t nibble_context_size(const nibble_session* session) { return session ? session->session.context() : 0; }

nibble_status nibble_answer_defaults(const nibble_model* model, nibble_answer_options* options) {
  return guarded([&] {
    const nibble::Sampling usual = unwrap(model).default_sampling();
    *required(options, "options") = {.temperature = usual.temperature,
                                     .top_k = usual.top_k,
                                     .top_p = usual.top_p,
                                     .min_p = usual.min_p,
                                     .repetition_penalty = usual.repetition_penalty,
                                     .presence_penalty = usual.presence_penalty,
                                     .frequency_penalty = usual.frequency_penalty,
                                     .seed = -1,
                                     .max_tokens = nibble::AnswerOptions().max_tokens};
  });
}

nibble_status nibble_generate(nibble_session* session, const int32_t* prompt, size_t count,
                              const nibble_answer_options* options, nibble_answer* answer) {
  return guarded([&] {
    const nibble::Answer result =
        required(session, "session")->session.generate(items(prompt, count, "prompt"), unwrap(options));
    if (answer == nullptr) return;
    *answer = {.text = hand_over<nibble_text>(result.text),
               .tokens = hand_over<nibble_tokens>(result.tokens),
               .stop = result.stop,
               .seed = static_cast<int64_t>(result.seed),
               .reused_tokens = result.reused_tokens,
               .prompt_ms = result.prompt_ms,
               .decode_ms = result.decode_ms,
               .drafted_tokens = std::reduce(result.drafted.begin(), result.drafted.end()),
               .accepted_tokens = std::reduce(result.accepted.begin(), result.accepted.end())};
  });
}

nibble_status nibble_logits(nibble_session* session, const int32_t* tokens, size_t count, size_t rows,
                            const nibble_progress* progress, float* logits) {
  return guarded([&] {
    required(logits, "logits");
    nibble::Session& open = required(session, "session")->session;
    std::ranges::copy(open.logits(items(tokens, count, "tokens"), static_cast<int64_t>(rows), unwrap(progress)),
                      logits);
  });
}

nibble_status nibble_quantize(const nibble_quantize_job* job, const nibble_progress* progress, nibble_text* report) {
  return guarded([&] {
    const std::string text = nibble::quantize(unwrap(job), unwrap(progress));
    if (report != nullptr) *report = hand_over<nibble_text>(text);
  });
}
