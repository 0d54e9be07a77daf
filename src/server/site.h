#pragma once

#include <atomic>

#include "server/prompt.h"
#include "server/response_store.h"
#include "server/server.h"

namespace nibble::server {

// What the endpoints share.
struct Site {
  Site(const Vocabulary& vocabulary, const Tokenizer& tokenizer, Settings options)
      : options(std::move(options)),
        vocabulary(static_cast<int>(vocabulary.tokens.size())),
        chat_template(vocabulary.chat_template),
        tokenizer(tokenizer),
        prompter(vocabulary, tokenizer, this->options.thinking),
        grammars(tokenizer, this->vocabulary) {}

  const Settings options;
  const int vocabulary;
  const std::string chat_template;
  const Tokenizer tokenizer;
  const Prompter prompter;
  const GrammarCompiler grammars;
  ResponseStore responses;
  Service* service = nullptr;           // Set before any endpoint is called.
  std::atomic<bool> abandoned = false;  // The time to drain is up.
};

}  // namespace nibble::server
