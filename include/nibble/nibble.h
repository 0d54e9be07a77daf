// nibble's C interface. nibble.hpp is the C++ one, on which this is built; docs/library.md describes both.
//
// A function that can fail returns a status and leaves its results alone unless that is NIBBLE_OK. Text is UTF-8.
// A null pointer to options, and a zero or null field in them, takes the default.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define NIBBLE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum nibble_status {
  NIBBLE_OK,
  NIBBLE_INVALID_INPUT,  // A file, an option or a prompt is wrong, or asks for what nibble does not support.
  NIBBLE_OUT_OF_MEMORY,
  NIBBLE_DEVICE_ERROR,  // Nothing more can run on the session.
  NIBBLE_CANCELLED,     // By a nibble_progress.
  NIBBLE_FAILED,        // Anything else, such as a full disk.
} nibble_status;

NIBBLE_API const char* nibble_version(void);
// The cause of this thread's last failure. It lasts until the next.
NIBBLE_API const char* nibble_last_error(void);

// Results whose `data` the caller passes to free().
typedef struct nibble_tokens {
  int32_t* data;
  size_t size;
} nibble_tokens;

typedef struct nibble_text {
  char* data;  // With a zero byte after the `size` bytes.
  size_t size;
} nibble_text;

// Told how long work goes. Returning false cancels it.
typedef struct nibble_progress {
  bool (*report)(void* user, const char* task, int64_t done, int64_t total);
  void* user;
} nibble_progress;

// A model's description and tokenizer, without its weights. Any number of threads may use one at once.
typedef struct nibble_model nibble_model;

// `source` is a GGUF file, a Hugging Face folder, or OWNER/REPO[:QUANT] on the hub. `progress` may be null.
NIBBLE_API nibble_status nibble_model_open(const char* source, const nibble_progress* progress, nibble_model** model);
// Its sessions live on.
NIBBLE_API void nibble_model_close(nibble_model* model);
NIBBLE_API int32_t nibble_vocabulary_size(const nibble_model* model);

// After the BOS token if the model wants one. Spellings such as <|im_end|> become their tokens.
NIBBLE_API nibble_status nibble_tokenize(const nibble_model* model, const char* text, size_t size,
                                         nibble_tokens* tokens);
NIBBLE_API nibble_status nibble_detokenize(const nibble_model* model, const int32_t* tokens, size_t count,
                                           nibble_text* text);

typedef struct nibble_message {
  const char* role;  // "system", "user" or "assistant".
  const char* content;
} nibble_message;

typedef enum nibble_thinking { NIBBLE_THINKING_DEFAULT, NIBBLE_THINKING_ON, NIBBLE_THINKING_OFF } nibble_thinking;

// The prompt for a conversation's next answer. A control token's spelling in a message stays text.
NIBBLE_API nibble_status nibble_chat_prompt(const nibble_model* model, const nibble_message* messages, size_t count,
                                            nibble_thinking thinking, nibble_tokens* prompt);

// A model on a device, with the state of one text. Calls from several threads take turns.
typedef struct nibble_session nibble_session;

typedef struct nibble_session_options {
  const char* device;        // "auto", "cuda", "cpu" or "reference".
  int32_t threads;           // Of the CPU; by default one for each core.
  int32_t context;           // Positions; by default the model's, cut to what the device holds.
  int32_t chunk_size;        // Prompt tokens in one pass; a multiple of 64.
  int32_t activation_bits;   // 16, 8 or 4, in a prompt's matrix products.
  int32_t kv_bits;           // 16 or 8.
  const char* draft;         // "auto", "none", "ngram", "mtp", or a DFlash drafter's file, folder or hub name.
  int32_t draft_block_size;  // The most tokens that a round verifies.
  bool all_logits;           // Makes room for nibble_logits to give more than one row.
} nibble_session_options;

NIBBLE_API nibble_status nibble_session_open(const nibble_model* model, const nibble_session_options* options,
                                             const nibble_progress* progress, nibble_session** session);
NIBBLE_API void nibble_session_close(nibble_session* session);
// The positions that it has room for.
NIBBLE_API int32_t nibble_context_size(const nibble_session* session);

// Here a zero is a value like any other, so start from nibble_answer_defaults.
typedef struct nibble_answer_options {
  float temperature;
  int32_t top_k;
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  int64_t seed;  // Negative for a random one.
  int32_t max_tokens;
  bool ignore_eos;
  // Both may be null, and neither may use the session. `on_text` gets whole characters, with a zero byte after them.
  // `cancelled` is asked between tokens and between the chunks of a prompt.
  void (*on_text)(void* user, const char* text, size_t size);
  bool (*cancelled)(void* user);
  void* user;
} nibble_answer_options;

// The sampling that the model's publisher recommends, a random seed, and no limit but the context.
NIBBLE_API nibble_status nibble_answer_defaults(const nibble_model* model, nibble_answer_options* options);

typedef enum nibble_stop {
  NIBBLE_STOP_TOKEN,
  NIBBLE_STOP_MAX_TOKENS,
  NIBBLE_STOP_CONTEXT_FULL,
  NIBBLE_STOP_CANCELLED,
} nibble_stop;

typedef struct nibble_answer {
  nibble_text text;      // Reasoning included.
  nibble_tokens tokens;  // With the stop token, if one came.
  nibble_stop stop;
  int64_t seed;
  int32_t reused_tokens;  // Of the prompt; the session held them already.
  double prompt_ms;       // Until the first token.
  double decode_ms;       // From the first token to the last.
  int32_t drafted_tokens;
  int32_t accepted_tokens;  // Next to none means that the drafter is not this model's.
} nibble_answer;

// Continues the prompt. A prompt that extends the last one and its answer costs only what is new. `answer` may be null.
NIBBLE_API nibble_status nibble_generate(nibble_session* session, const int32_t* prompt, size_t count,
                                         const nibble_answer_options* options, nibble_answer* answer);

// The logits after each of the last `rows` tokens. `logits` has room for `rows` times the vocabulary's size.
NIBBLE_API nibble_status nibble_logits(nibble_session* session, const int32_t* tokens, size_t count, size_t rows,
                                       const nibble_progress* progress, float* logits);

typedef struct nibble_quantize_job {
  const char* source;  // As for nibble_model_open.
  const char* output;  // A GGUF file, which appears whole or not at all.
  // Exactly one of these: a type such as "gqh4", or the most bits a weight that all tensors together may take.
  const char* type;
  double bits;
  // Calibration happens with `bits`, with a text or on request. Without a text, the model writes its own.
  const char* calibration_text;
  bool calibrate;
  int32_t calibration_tokens;
  const char* device;  // That runs the model.
  // Holds what a cancelled run has done, for the next. By default OUTPUT.work, which is removed at the end.
  const char* work_folder;
  int64_t split_bytes;  // If positive, the output is written in parts of about this size at most.
} nibble_quantize_job;

// `report` may be null. It is for people: the file's types and sizes, and any tensor that needed more bits.
NIBBLE_API nibble_status nibble_quantize(const nibble_quantize_job* job, const nibble_progress* progress,
                                         nibble_text* report);

#ifdef __cplusplus
}
#endif
