#include "models/model.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace nibble {

Model::Model(Checkpoint checkpoint) : checkpoint_(std::move(checkpoint)), config_(read_config(checkpoint_)) {
  if (config_.dflash)
    throw InvalidInput("this is a drafter, which cannot run alone; give it to --draft beside its model");
  if (!checkpoint_.metadata.find_value("tokenizer.ggml.tokens")) return;
  Vocabulary vocabulary = read_vocabulary(checkpoint_.metadata);
  vocabulary.pad(config_.vocabulary);
  tokenizer_.emplace(vocabulary);
  try {
    chat_template_.emplace(vocabulary);
  } catch (const InvalidInput& error) {
    template_fault_ = error.what();
  }
}

const ChatTemplate& Model::chat_template() const {
  if (!chat_template_) throw InvalidInput("{}", template_fault_);
  return *chat_template_;
}

const Tokenizer& Model::tokenizer() const {
  if (!tokenizer_) throw InvalidInput("the model has no tokenizer, so it cannot read text; is tokenizer.json missing?");
  return *tokenizer_;
}

Sampling Model::default_sampling() const {
  const Metadata& metadata = checkpoint_.metadata;
  Sampling sampling;
  if (!metadata.find_value("general.sampling.temp")) sampling = {.temperature = 0.7F, .top_k = 40, .top_p = 0.9F};
  const auto read = [&](const std::string& key, float& value) {
    value = static_cast<float>(metadata.find<double>("general.sampling." + key).value_or(value));
  };
  read("temp", sampling.temperature);
  read("top_p", sampling.top_p);
  read("min_p", sampling.min_p);
  read("penalty_repeat", sampling.repetition_penalty);
  const int64_t top_k = metadata.find<int64_t>("general.sampling.top_k").value_or(sampling.top_k);
  sampling.top_k = static_cast<int>(std::clamp<int64_t>(top_k, 0, config_.vocabulary));  // Some write -1 for "all".
  return sampling;
}

}  // namespace nibble
