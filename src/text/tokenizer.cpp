#include "text/tokenizer.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "core/error.h"
#include "text/byte_pairs.h"
#include "text/passage_cache.h"
#include "text/splitter.h"
#include "text/utf8.h"
#include "text/utf8_stream.h"

namespace nibble {
namespace {

constexpr size_t kMaxTextBytes = size_t{1} << 28;  // Keeps positions within 32 bits, even after NFC.
constexpr size_t kMaxAddedTokenBytes = 256;        // Bounds the work of matching at each byte of a text.
constexpr size_t kMaxExpressions = 16;
constexpr size_t kMinRememberedBytes = 16 << 10;  // A shorter text takes about a millisecond at most.

// GGUF has room for one EOS token, but models end their turns with any of these.
constexpr std::array<std::string_view, 5> kTurnEnds = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>",
                                                       "<|end_of_text|>"};

// The least trusted origin in which this added token is still recognised.
Origin lowest_origin(std::string_view spelling, TokenType type) {
  if (type == TokenType::kControl || spelling.starts_with("<|")) return Origin::kTemplate;
  const bool markup =
      (spelling.starts_with('<') && spelling.ends_with('>')) || (spelling.starts_with('[') && spelling.ends_with(']'));
  return markup ? Origin::kAuthor : Origin::kOutside;
}

// A trie of the tokens that are matched literally.
class AddedTokens {
 public:
  struct Match {
    size_t size = 0;  // Zero if there is none.
    int32_t id = 0;
  };

  void add(std::string_view spelling, int32_t id, Origin lowest) {
    first_bytes_[static_cast<uint8_t>(spelling[0])] = true;
    size_t node = 0;
    for (const char byte : spelling) {
      node = edges_.try_emplace(edge(node, byte), nodes_.size()).first->second;
      if (node == nodes_.size()) nodes_.emplace_back();
    }
    nodes_[node] = {id, lowest};
  }

  // The longest token at `position` that the origins of its bytes allow. Without `marks`, all are allowed.
  Match match(std::string_view text, size_t position, const MarkedText* marks) const {
    Match longest;
    if (!first_bytes_[static_cast<uint8_t>(text[position])]) return longest;
    Origin origin = Origin::kTemplate;
    for (size_t node = 0, i = position; i < text.size(); ++i) {
      const auto next = edges_.find(edge(node, text[i]));
      if (next == edges_.end()) break;
      node = next->second;
      if (marks != nullptr) origin = std::max(origin, marks->origin(i));
      if (nodes_[node].id >= 0 && origin <= nodes_[node].lowest) longest = {i + 1 - position, nodes_[node].id};
    }
    return longest;
  }

 private:
  struct Node {
    int32_t id = -1;
    Origin lowest = Origin::kTemplate;
  };

  static size_t edge(size_t node, char byte) { return node << 8 | static_cast<uint8_t>(byte); }

  std::array<bool, 256> first_bytes_{};
  std::vector<Node> nodes_{1};
  std::unordered_map<size_t, size_t> edges_;
};

const Vocabulary& validated(const Vocabulary& vocabulary) {
  const int64_t size = std::ssize(vocabulary.tokens);
  if (size == 0 || size > Vocabulary::kMaxTokens || size != std::ssize(vocabulary.types)) {
    throw InvalidInput("the vocabulary has {} tokens and {} types; it needs as many of each, from 1 to {}", size,
                       vocabulary.types.size(), Vocabulary::kMaxTokens);
  }
  if (vocabulary.pre_tokenizer.expressions.size() > kMaxExpressions) {
    throw InvalidInput("the tokenizer has {} split expressions; the limit is {}",
                       vocabulary.pre_tokenizer.expressions.size(), kMaxExpressions);
  }
  std::vector<int32_t> named = vocabulary.stop_tokens;
  named.insert(named.end(), {vocabulary.bos.value_or(0), vocabulary.eos.value_or(0)});
  for (const int32_t id : named) {
    if (id < 0 || id >= size) throw InvalidInput("the BOS or stop token {} is outside the vocabulary of {}", id, size);
  }
  return vocabulary;
}

}  // namespace

class Tokenizer::Tables {
 public:
  explicit Tables(const Vocabulary& vocabulary)
      : pairs(vocabulary),
        types(vocabulary.types),
        first_token(vocabulary.add_bos ? vocabulary.bos : std::nullopt),
        stop_tokens(vocabulary.stop_tokens),
        splitters_(vocabulary.pre_tokenizer.expressions.begin(), vocabulary.pre_tokenizer.expressions.end()),
        normalize_(vocabulary.pre_tokenizer.normalize) {
    if (vocabulary.eos) stop_tokens.push_back(*vocabulary.eos);
    for (int32_t id = 0; id < std::ssize(types); ++id) {
      if (types[id] == TokenType::kUnused) continue;
      real_token_count = id + 1;
      const std::string& spelling = vocabulary.tokens[id];
      if (types[id] == TokenType::kNormal || spelling.empty()) continue;
      if (spelling.size() > kMaxAddedTokenBytes) {
        throw InvalidInput("added token {} has {} bytes; the limit is {}", id, spelling.size(), kMaxAddedTokenBytes);
      }
      require_utf8(spelling, "added token " + std::to_string(id));
      added_.add(spelling, id, lowest_origin(spelling, types[id]));
      if (std::find(kTurnEnds.begin(), kTurnEnds.end(), spelling) != kTurnEnds.end()) stop_tokens.push_back(id);
    }
    if (real_token_count == 0) throw InvalidInput("every token of the vocabulary is marked as unused");
    std::sort(stop_tokens.begin(), stop_tokens.end());
    stop_tokens.erase(std::unique(stop_tokens.begin(), stop_tokens.end()), stop_tokens.end());
  }

  std::vector<int32_t> encode(std::string_view text, const MarkedText* marks) const {
    if (text.size() > kMaxTextBytes) {
      throw InvalidInput("the text has {} bytes; the limit is {}", text.size(), kMaxTextBytes);
    }
    require_utf8(text, "the text");
    std::vector<int32_t> ids;
    const bool remembers = marks != nullptr && text.size() >= kMinRememberedBytes;  // Only conversations come back.
    const auto encode_passage = [&](std::string_view passage) {
      if (!remembers) return encode_ordinary(passage, ids);
      if (passages_.append(passage, ids)) return;
      const size_t first = ids.size();
      encode_ordinary(passage, ids);
      passages_.put(passage, std::span(ids).subspan(first));
    };
    size_t done = 0;
    for (size_t position = 0; position < text.size();) {
      const AddedTokens::Match match = added_.match(text, position, marks);
      if (match.size == 0) {
        ++position;
        continue;
      }
      encode_passage(text.substr(done, position - done));
      ids.push_back(match.id);
      done = position += match.size;
    }
    encode_passage(text.substr(done));
    return ids;
  }

  void require_id(int32_t id) const {
    if (id < 0 || id >= std::ssize(types)) {
      throw InvalidInput("token {} is outside the vocabulary of {}", id, types.size());
    }
  }

  BytePairs pairs;
  std::vector<TokenType> types;
  std::optional<int32_t> first_token;
  std::vector<int32_t> stop_tokens;  // Ascending.
  int32_t real_token_count = 0;

 private:
  void encode_ordinary(std::string_view text, std::vector<int32_t>& ids) const {
    if (text.empty()) return;
    const std::string normalized = normalize_ ? to_nfc(text) : "";
    std::vector<std::string_view> pieces = {normalize_ ? normalized : text};
    for (const Splitter& splitter : splitters_) splitter.split(pieces);
    pairs.encode(pieces, ids);
  }

  AddedTokens added_;
  std::vector<Splitter> splitters_;
  bool normalize_;
  mutable PassageCache passages_;
};

Tokenizer::Tokenizer(const Vocabulary& vocabulary) : tables_(std::make_shared<Tables>(validated(vocabulary))) {}

std::vector<int32_t> Tokenizer::encode(std::string_view text) const { return tables_->encode(text, nullptr); }

std::vector<int32_t> Tokenizer::encode(const MarkedText& text) const { return tables_->encode(text.str(), &text); }

std::vector<int32_t> Tokenizer::encode_document(std::string_view text) const {
  std::vector<int32_t> ids = encode(text);
  if (tables_->first_token) ids.insert(ids.begin(), *tables_->first_token);
  return ids;
}

std::string_view Tokenizer::piece(int32_t id) const {
  tables_->require_id(id);
  return tables_->pairs.bytes(id);
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  Utf8Stream stream;
  std::string text;
  for (const int32_t id : ids) text += stream.push(piece(id));
  text += stream.finish();
  return text;
}

TokenType Tokenizer::type(int32_t id) const {
  tables_->require_id(id);
  return tables_->types[id];
}

int32_t Tokenizer::real_token_count() const { return tables_->real_token_count; }

std::span<const int32_t> Tokenizer::stop_tokens() const { return tables_->stop_tokens; }

bool Tokenizer::is_stop(int32_t id) const {
  return std::binary_search(tables_->stop_tokens.begin(), tables_->stop_tokens.end(), id);
}

}  // namespace nibble
