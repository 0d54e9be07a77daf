// Structured output, through xgrammar.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "text/tokenizer.h"
#include "text/tool_calls.h"

namespace nibble {

struct Constraint {
  enum Kind { kSchema, kRegex, kGbnf, kChoices };

  Kind kind = kSchema;
  std::string source;  // JSON text for a schema, and for the list of choices.
};

// The answers that are allowed: text that meets the constraint, or calls that meet their tools' schemas.
struct GrammarRules {
  std::optional<Constraint> text;  // Without one, any text.
  std::span<const Tool> tools;
  CallStyle style = CallStyle::kXml;
  bool requires_call = false;
  bool single_call = false;
};

// A place in a grammar. A stop token is allowed where the answer is complete; nothing may be asked after it.
// Other requests wait while it works, so it throws InvalidInput if it keeps being slow.
class Matcher {
 public:
  virtual ~Matcher() = default;

  // Sets bit t % 32 of word t / 32 for each allowed token t. Throws InvalidInput if there is none.
  virtual void fill(std::span<uint32_t> mask) = 0;
  // False, with nothing changed, if the token is not allowed.
  virtual bool accept(int32_t token) = 0;
  virtual void rewind(int count) = 0;
};

// Keeps the grammars that it compiled last. Threads may share one.
class GrammarCompiler {
 public:
  static constexpr size_t kMaxSourceBytes = 256 << 10;

  GrammarCompiler(Tokenizer tokenizer, int vocabulary);
  ~GrammarCompiler();

  // Throws InvalidInput for what is malformed, too large or too slow to compile, and for a keyword that it would have
  // to ignore in the constraint or in a strict tool.
  std::unique_ptr<Matcher> compile(const GrammarRules& rules) const;

 private:
  struct Tables;
  std::unique_ptr<Tables> tables_;
};

// What a token adds to an answer: nothing, if it only structures prompts, as <|im_start|> does.
std::string_view answer_piece(const Tokenizer& tokenizer, int32_t token);

}  // namespace nibble
