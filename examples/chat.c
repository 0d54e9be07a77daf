// A chat that takes a message a line.
#include <nibble/nibble.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_MESSAGES = 1000 };

static void check(nibble_status status) {
  if (status == NIBBLE_OK) return;
  fprintf(stderr, "%s\n", nibble_last_error());
  exit(1);
}

static void print(void* file, const char* text, size_t size) {
  fwrite(text, 1, size, file);
  fflush(file);
}

// Returns a line for the caller to free, or null at the end.
static char* read_line(void) {
  char* line = NULL;
  size_t capacity = 0;
  if (getline(&line, &capacity, stdin) < 0) {
    free(line);
    return NULL;
  }
  line[strcspn(line, "\n")] = '\0';
  return line;
}

int main(int argc, char** argv) {
  if (argc != 4) {
    fprintf(stderr, "usage: %s MODEL MAX_TOKENS SEED\n", argv[0]);
    return 2;
  }
  nibble_model* model;
  nibble_session* session;
  nibble_answer_options options;
  check(nibble_model_open(argv[1], NULL, &model));
  check(nibble_session_open(model, NULL, NULL, &session));
  check(nibble_answer_defaults(model, &options));
  options.max_tokens = atoi(argv[2]);
  options.seed = atoi(argv[3]);
  options.on_text = print;
  options.user = stdout;

  nibble_message messages[MAX_MESSAGES];
  size_t count = 0;
  for (char* line; count < MAX_MESSAGES && (line = read_line());) {
    nibble_tokens prompt;
    nibble_answer answer;
    messages[count++] = (nibble_message){"user", line};
    check(nibble_chat_prompt(model, messages, count, NIBBLE_THINKING_DEFAULT, &prompt));
    check(nibble_generate(session, prompt.data, prompt.size, &options, &answer));
    messages[count++] = (nibble_message){"assistant", answer.text.data};
    print(stdout, "\n", 1);
    fprintf(stderr, "answer: %zu tokens\n", answer.tokens.size);
    free(prompt.data);
    free(answer.tokens.data);
  }

  while (count > 0) free((char*)messages[--count].content);
  nibble_session_close(session);
  nibble_model_close(model);
}
