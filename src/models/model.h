#pragma once

#include <optional>
#include <string>

#include "io/checkpoint.h"
#include "models/config.h"
#include "ops/sampling.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace nibble {

// A checkpoint that has passed every check short of reading its weights.
class Model {
 public:
  explicit Model(Checkpoint checkpoint);

  const Checkpoint& checkpoint() const { return checkpoint_; }
  const ModelConfig& config() const { return config_; }

  // Throws InvalidInput if there is none. Such a model still runs on token ids.
  const Tokenizer& tokenizer() const;
  // Throws InvalidInput if there is none, or it is malformed. Such a model still continues raw text.
  const ChatTemplate& chat_template() const;
  // The ids that may be sampled: all but the embedding's padding rows.
  int real_token_count() const { return tokenizer_ ? tokenizer_->real_token_count() : config_.vocabulary; }

  // What the publisher recommends in `general.sampling.*`, or moderate values if it names no temperature.
  Sampling default_sampling() const;

 private:
  Checkpoint checkpoint_;
  ModelConfig config_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatTemplate> chat_template_;
  std::string template_fault_ = "the model has no tokenizer, and so no chat template";
};

}  // namespace nibble
