// nibble's C++ interface, on which the C interface, the Python module and the commands are built. docs/library.md
// describes it. Text is UTF-8. Failures are exceptions whose message names the cause.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "nibble/nibble.h"

namespace nibble {

// Which kind of failure an exception from this interface is.
NIBBLE_API nibble_status status_of(const std::exception& error);

// Told how long work goes. It may be empty, and may throw to cancel the work.
using Progress = std::function<void(std::string_view task, int64_t done, int64_t total)>;

// Gets lines for people, without their line breaks. It may be empty.
using Log = std::function<void(const std::string& line)>;

// What the device "auto" stands for on this machine: "cuda" or "cpu".
NIBBLE_API std::string automatic_device();

// A model's description and tokenizer, without its weights. Any number of threads may use one at once.
class Model;

// `source` is a GGUF file, a Hugging Face folder, or OWNER/REPO[:QUANT] on the hub, which is reached as HF_HOME,
// HF_TOKEN and the hub's other environment variables say.
NIBBLE_API std::shared_ptr<const Model> open_model(const std::string& source, const Progress& progress = {});
NIBBLE_API int vocabulary_size(const Model& model);

// After the BOS token if the model wants one. Spellings such as <|im_end|> become their tokens.
NIBBLE_API std::vector<int32_t> tokenize(const Model& model, std::string_view text);
NIBBLE_API std::string detokenize(const Model& model, std::span<const int32_t> tokens);

struct Message {
  std::string role;     // "system", "user" or "assistant".
  std::string content;  // Of an earlier answer, its whole text; the template decides what becomes of its reasoning.
};

// The prompt for a conversation's next answer. A control token's spelling in a message stays text.
NIBBLE_API std::vector<int32_t> chat_prompt(const Model& model, const std::vector<Message>& messages,
                                            std::optional<bool> thinking = {});

// A zero takes the default.
struct SessionOptions {
  std::string device = "auto";  // Or "cuda", "cpu" or "reference".
  int threads = 0;              // Of the CPU; by default one for each core.
  int context = 0;              // Positions; by default the model's, cut to what the device holds.
  int chunk_size = 0;           // Prompt tokens in one pass; a multiple of 64.
  int activation_bits = 0;      // 16, 8 or 4, in a prompt's matrix products.
  int kv_bits = 0;              // 16 or 8.
  std::string draft = "auto";   // Or "none", "ngram", "mtp", or a DFlash drafter's file, folder or hub name.
  int draft_block_size = 0;     // The most tokens that a round verifies.
  bool all_logits = false;      // Makes room for Session::logits to give more than one row.
  Log log;  // Told of the device and the memory plan, and later of a drafter that does not suit the model.

  // For measuring.
  bool draft_fixed = false;  // Verifies every draft, whether or not that pays.
  std::string card;          // Another GPU whose features and limits to assume, as in "sm_86".
  std::string route;         // A kernel route to take wherever it can serve.
  bool census = false;       // Times every operator for Session::census, which slows the steps.
};

// What is not given comes from the model, and the seed from the system.
struct SamplingOptions {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<uint64_t> seed;
};

// With every value given. Throws for one that is out of range.
NIBBLE_API SamplingOptions complete_sampling(const Model& model, const SamplingOptions& options);

struct AnswerOptions {
  SamplingOptions sampling;
  int max_tokens = std::numeric_limits<int>::max();
  bool ignore_eos = false;
  // Both may be empty, and neither may use the session.
  std::function<void(const std::string& text)> on_text;  // Gets whole characters.
  std::function<bool()> cancelled;                       // Asked between tokens and between the chunks of a prompt.
};

struct Answer {
  std::string text;             // Reasoning included.
  std::vector<int32_t> tokens;  // With the stop token, if one came.
  nibble_stop stop = NIBBLE_STOP_CANCELLED;
  uint64_t seed = 0;
  int reused_tokens = 0;  // Of the prompt; the session held them already.
  int prompt_tokens = 0;  // Those that were computed.
  double prompt_ms = 0;   // Until the first token.
  double decode_ms = 0;   // From the first token to the last.
  int draft_rounds = 0;
  std::vector<int> drafted;  // By position in a round's block.
  std::vector<int> accepted;
};

// "stop_token", "max_tokens", "context_full" or "cancelled".
NIBBLE_API std::string_view stop_name(nibble_stop stop);

// A model on a device, with all the memory that it will ever use and the state of one text. A prompt that extends that
// text costs only what is new. Calls from several threads take turns.
class NIBBLE_API Session {
 public:
  explicit Session(std::shared_ptr<const Model> model, const SessionOptions& options = {},
                   const Progress& progress = {});
  Session(Session&&) noexcept;
  Session& operator=(Session&&) noexcept;
  ~Session();

  const std::shared_ptr<const Model>& model() const;
  std::string device() const;  // "cuda", "cpu" or "reference".
  int context() const;
  std::string_view drafter() const;  // "none", "ngram", "mtp" or "dflash".
  int draft_block_size() const;      // The most tokens that a round with an MTP or DFlash drafter verifies.
  std::string census() const;        // A table of calls and time by operator, width and route.

  Answer generate(std::span<const int32_t> prompt, const AnswerOptions& options = {});
  // Those after each of the last `rows` tokens, a vocabulary to a row.
  std::vector<float> logits(std::span<const int32_t> tokens, int64_t rows = 1, const Progress& progress = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

struct QuantizeJob {
  std::string source;  // As for open_model.
  std::string output;  // A GGUF file, which appears whole or not at all.
  // Exactly one of these: a type such as "gqh4", or the most bits a weight that all tensors together may take.
  std::optional<std::string> type;
  std::optional<double> bits;

  // Calibration happens with `bits`, with a text or on request. Without a text, the model writes its own.
  std::optional<std::string> calibration_text;
  bool calibrate = false;
  std::optional<int> calibration_tokens;
  std::string device = "auto";  // That runs the model.
  // Holds what a cancelled run has done, for the next. By default OUTPUT.work, which is removed at the end.
  std::optional<std::string> work_folder;

  int64_t split_bytes = 0;  // If positive, the output is written in parts of about this size at most.
};

// Returns a report for people: the file's types and sizes, and any tensor that needed more bits.
NIBBLE_API std::string quantize(const QuantizeJob& job, const Progress& progress = {});

}  // namespace nibble
