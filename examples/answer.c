// Streams a model's greedy answer to a question.
#include <nibble/nibble.h>
#include <stdio.h>
#include <stdlib.h>

static void check(nibble_status status) {
  if (status == NIBBLE_OK) return;
  fprintf(stderr, "%s\n", nibble_last_error());
  exit(1);
}

static void print(void* file, const char* text, size_t size) {
  fwrite(text, 1, size, file);
  fflush(file);
}

int main(int argc, char** argv) {
  if (argc != 4) {
    fprintf(stderr, "usage: %s MODEL QUESTION MAX_TOKENS\n", argv[0]);
    return 2;
  }
  nibble_model* model;
  check(nibble_model_open(argv[1], NULL, &model));
  const nibble_message question = {"user", argv[2]};
  nibble_tokens prompt;
  check(nibble_chat_prompt(model, &question, 1, NIBBLE_THINKING_DEFAULT, &prompt));

  nibble_session* session;
  check(nibble_session_open(model, NULL, NULL, &session));
  nibble_answer_options options;
  check(nibble_answer_defaults(model, &options));
  options.temperature = 0;
  options.max_tokens = atoi(argv[3]);
  options.on_text = print;
  options.user = stdout;
  nibble_answer answer;
  check(nibble_generate(session, prompt.data, prompt.size, &options, &answer));
  printf("\n");
  fprintf(stderr, "%zu tokens in %.3f + %.3f ms\n", answer.tokens.size, answer.prompt_ms, answer.decode_ms);

  free(answer.text.data);
  free(answer.tokens.data);
  free(prompt.data);
  nibble_session_close(session);
  nibble_model_close(model);
}
