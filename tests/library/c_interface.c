// Uses every function of nibble.h on the model at argv[1]. It writes argv[2], and prints a seeded answer's tokens for
// test_c.py.
#include <assert.h>
#include <nibble/nibble.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OK(call) assert((call) == NIBBLE_OK)
#define REFUSED(call, cause) assert((call) == NIBBLE_INVALID_INPUT && strstr(nibble_last_error(), cause))

static bool give_up(void* user, const char* task, int64_t done, int64_t total) {
  assert(strlen(task) > 0 && done <= total);
  ++*(int*)user;
  return false;
}

static void append(void* user, const char* text, size_t size) { strncat(user, text, size); }
static bool third_time(void* user) { return ++*(int*)user == 3; }

static void check_text(const nibble_model* model) {
  nibble_tokens tokens;
  nibble_text text;
  OK(nibble_tokenize(model, "a\0\xc3\xa9", 4, &tokens));
  OK(nibble_detokenize(model, tokens.data, tokens.size, &text));
  assert(text.size == 4 && memcmp(text.data, "a\0\xc3\xa9", 5) == 0);
  REFUSED(nibble_tokenize(model, "\xff", 1, &tokens), "UTF-8");
  REFUSED(nibble_tokenize(model, NULL, 1, &tokens), "text is null");
  REFUSED(nibble_tokenize(NULL, "", 0, &tokens), "model is null");
  free(tokens.data);
  free(text.data);
}

static void check_answers(nibble_session* session, nibble_tokens prompt, nibble_answer_options options) {
  char streamed[1024] = "";
  options.temperature = 1.5F;
  options.top_k = 50;
  options.top_p = 0.8F;
  options.min_p = 0.01F;
  options.repetition_penalty = 1.5F;
  options.presence_penalty = -1;
  options.frequency_penalty = 2;
  options.seed = 7;
  options.max_tokens = 12;
  options.ignore_eos = true;
  options.on_text = append;
  options.user = streamed;
  nibble_answer answer;
  OK(nibble_generate(session, prompt.data, prompt.size, &options, &answer));
  assert(answer.stop == NIBBLE_STOP_MAX_TOKENS && answer.seed == 7 && strcmp(streamed, answer.text.data) == 0);
  for (size_t at = 0; at < answer.tokens.size; ++at) printf("%d ", answer.tokens.data[at]);
  free(answer.text.data);
  free(answer.tokens.data);

  int asked = 0;
  options.temperature = 0;
  options.repetition_penalty = 1;
  options.on_text = NULL;
  options.cancelled = third_time;
  options.user = &asked;
  OK(nibble_generate(session, prompt.data, prompt.size, &options, &answer));
  assert(answer.stop == NIBBLE_STOP_CANCELLED && answer.tokens.size == 2);

  float logits[1024];
  OK(nibble_logits(session, prompt.data, prompt.size, 1, NULL, logits));
  for (int token = 0; token < 256; ++token) assert(logits[token] <= logits[answer.tokens.data[0]]);
  REFUSED(nibble_logits(session, prompt.data, prompt.size, 2, NULL, logits), "all_logits");
  REFUSED(nibble_generate(session, NULL, 0, NULL, NULL), "empty");
  free(answer.text.data);
  free(answer.tokens.data);
}

int main(int argc, char** argv) {
  assert(argc == 3 && strlen(nibble_version()) > 0);
  nibble_model* model = NULL;
  REFUSED(nibble_model_open("absent.gguf", NULL, &model), "absent.gguf");
  assert(model == NULL);
  OK(nibble_model_open(argv[1], NULL, &model));
  assert(nibble_vocabulary_size(model) == 1024);
  check_text(model);

  const nibble_message question = {"user", "Hello"};
  nibble_tokens prompt;
  nibble_answer_options defaults;
  OK(nibble_chat_prompt(model, &question, 1, NIBBLE_THINKING_DEFAULT, &prompt));
  OK(nibble_answer_defaults(model, &defaults));

  int reports = 0;
  const nibble_progress impatient = {give_up, &reports};
  const nibble_session_options options = {.device = "cpu", .context = 128};
  nibble_session* session = NULL;
  assert(nibble_session_open(model, &options, &impatient, &session) == NIBBLE_CANCELLED && reports == 1 && !session);
  OK(nibble_session_open(model, &options, NULL, &session));
  assert(nibble_context_size(session) == 128);
  nibble_model_close(model);
  check_answers(session, prompt, defaults);
  nibble_session_close(session);
  free(prompt.data);

  const nibble_quantize_job job = {.source = argv[1], .output = argv[2], .type = "q8_0"};
  nibble_text report;
  assert(nibble_quantize(&job, &impatient, NULL) == NIBBLE_CANCELLED && fopen(job.output, "r") == NULL);
  OK(nibble_quantize(&job, NULL, &report));
  assert(strstr(report.data, "q8_0"));
  free(report.data);
}
