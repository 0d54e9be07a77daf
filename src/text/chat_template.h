#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>

#include "text/marked_text.h"
#include "text/vocabulary.h"

namespace nibble {

namespace jinja {
class Template;
}

struct ChatMessage {
  std::string role;  // system, user or assistant
  std::string content;
};

// A model's Jinja chat template, rendered as `transformers` renders it. Pass the result to `Tokenizer::encode`.
// Immutable: copies are cheap, and threads may share one. Throws InvalidInput when the vocabulary has no template, and
// when the template is malformed, fails, raises an exception of its own or passes a limit.
class ChatTemplate {
 public:
  explicit ChatTemplate(const Vocabulary& vocabulary);

  // `variables` is an object with `messages` and perhaps `tools`, `add_generation_prompt` (false if absent) and any
  // that the template knows, such as `enable_thinking`.
  MarkedText render(const nlohmann::ordered_json& variables) const;

  // The prompt for the next answer in a plain conversation. Without `enable_thinking`, the template decides.
  MarkedText render_prompt(std::span<const ChatMessage> messages, std::optional<bool> enable_thinking = {}) const;

 private:
  std::shared_ptr<const jinja::Template> template_;
  std::optional<std::string> bos_token_;
  std::optional<std::string> eos_token_;
  bool takes_reasoning_;  // Apart from the answer.
};

}  // namespace nibble
