#include <doctest/doctest.h>
#include <rapidcheck.h>

#include <algorithm>
#include <latch>
#include <mutex>
#include <string>
#include <thread>

#include "core/error.h"
#include "text/chat_template.h"
#include "text/jinja/template.h"
#include "text/passage_cache.h"
#include "text/time_limits.h"
#include "text/tokenizer.h"
#include "text/utf8.h"
#include "text/utf8_stream.h"

namespace nibble {
namespace {

using Ids = std::vector<int32_t>;
using doctest::Contains;

enum : int32_t { kDoubleA = 256, kEndOfText, kTurnEnd, kThink, kUser, kTwoSpaces, kRealTokens };

// Each byte is the token of its own value.
Vocabulary small_vocabulary() {
  Vocabulary vocabulary{.merges = {"a a"}, .pre_tokenizer = named_pre_tokenizer("qwen35"), .eos = kTurnEnd};
  for (int byte = 0; byte < 256; ++byte) vocabulary.tokens.push_back(to_byte_alphabet(std::string(1, byte)));
  vocabulary.tokens.insert(vocabulary.tokens.end(), {"aa", "<|endoftext|>", "<|im_end|>", "<think>", "<|user|>", "  "});
  vocabulary.types.assign(kEndOfText, TokenType::kNormal);
  vocabulary.types.resize(kRealTokens, TokenType::kControl);
  vocabulary.types[kThink] = vocabulary.types[kTwoSpaces] = TokenType::kUserDefined;
  vocabulary.pad(kRealTokens + 3);
  return vocabulary;
}

// The added tokens in the prompt for one message, whose content the template knows as `m`.
Ids added_tokens(const std::string& source, const std::string& role, const std::string& content) {
  Vocabulary vocabulary = small_vocabulary();
  vocabulary.chat_template = "{% set m = messages[0].content %}" + source;
  Ids ids = Tokenizer(vocabulary).encode(ChatTemplate(vocabulary).render_prompt({{{role, content}}}));
  std::erase_if(ids, [](int32_t id) { return id < kEndOfText; });
  return ids;
}

std::string repeated(std::string_view unit, int times) {
  std::string text;
  for (int i = 0; i < times; ++i) text += unit;
  return text;
}

TEST_CASE("an answer's reasoning is set apart only for a template that takes it so") {
  const auto rendered = [](const std::string& source) {
    Vocabulary vocabulary = small_vocabulary();
    vocabulary.chat_template = source;
    return ChatTemplate(vocabulary).render_prompt({{{"assistant", "one</think>two"}}}).str();
  };
  CHECK(rendered("{{ messages[0].content }}") == "one</think>two");
  CHECK(rendered("{{ messages[0].content }}, {{ messages[0].reasoning_content }}") == "two, one");
}

TEST_CASE("a trial that inherits a held lock is tried again") {
  std::mutex mutex;
  std::latch held(1);
  const std::jthread holder([&] {
    const std::lock_guard lock(mutex);
    held.count_down();
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
  });
  held.wait();
  CHECK(finishes_within(1, [&] { const std::lock_guard lock(mutex); }));
}

TEST_CASE("a vocabulary survives metadata, with keys of our own only where GGUF's fall short") {
  Vocabulary vocabulary = small_vocabulary();
  const auto round_trip = [&] {
    Metadata metadata;
    write_vocabulary(vocabulary, metadata);
    CHECK(read_vocabulary(metadata) == vocabulary);
    const bool extended = metadata.find_value("tokenizer.nibble.split_expressions") != nullptr;
    return metadata.get<std::string>("tokenizer.ggml.pre") + (extended ? "+" : "");
  };
  for (const char* name : {"qwen35", "qwen2", "llama-bpe", "tekken", "smollm", "gpt-2"}) {
    vocabulary.pre_tokenizer = named_pre_tokenizer(name);
    CHECK(round_trip() == name);
  }
  vocabulary.bos = kEndOfText;
  vocabulary.add_bos = true;
  vocabulary.stop_tokens = {kUser, kThink};
  vocabulary.chat_template = "{{ 1 }}";
  vocabulary.pre_tokenizer.normalize = true;
  CHECK(round_trip() == "gpt-2+");
  vocabulary.pre_tokenizer.expressions = {"a+"};
  CHECK(round_trip() == "custom+");
}

TEST_CASE("other tokenizers are refused by name") {
  Metadata metadata;
  write_vocabulary(small_vocabulary(), metadata);
  metadata.set("tokenizer.ggml.pre", std::string("falcon"));
  CHECK_THROWS_WITH_AS(read_vocabulary(metadata), Contains("falcon"), InvalidInput);
  metadata.set("tokenizer.ggml.model", std::string("llama"));
  CHECK_THROWS_WITH_AS(read_vocabulary(metadata), Contains("SentencePiece"), InvalidInput);
}

TEST_CASE("a Hugging Face folder's files add tokens, stop tokens and the template") {
  const Vocabulary vocabulary = parse_huggingface_vocabulary({
      .tokenizer = R"({"pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": {"a": 0}, "merges": []}})",
      .tokenizer_config = R"({"added_tokens_decoder": {"2": {"content": "</s>", "special": true}},
                              "eos_token": {"content": "</s>"}, "chat_template": "old"})",
      .generation_config = R"({"eos_token_id": [0, 2]})",
      .chat_template = "new",
  });
  CHECK(vocabulary.types == std::vector{TokenType::kNormal, TokenType::kUnused, TokenType::kControl});
  CHECK(vocabulary.eos == 2);
  CHECK(vocabulary.stop_tokens == Ids{0});
  CHECK(vocabulary.chat_template == "new");
}

TEST_CASE("padding is no token, and every known end of turn stops") {
  const Tokenizer tokenizer(small_vocabulary());
  CHECK(tokenizer.real_token_count() == kRealTokens);
  CHECK(tokenizer.piece(kRealTokens).empty());
  CHECK(Ids(tokenizer.stop_tokens().begin(), tokenizer.stop_tokens().end()) == Ids{kEndOfText, kTurnEnd});
  CHECK(tokenizer.is_stop(kEndOfText));
  CHECK_FALSE(tokenizer.is_stop(kUser));
  CHECK_THROWS_AS(tokenizer.piece(kRealTokens + 3), InvalidInput);
}

TEST_CASE("threads share a tokenizer, and a megabyte without a break decodes to its NFC") {
  const Tokenizer tokenizer(small_vocabulary());
  std::vector<std::jthread> threads;
  for (const char* unit : {"a", "\t", "\t\n", "\u0301\u0323"}) {
    threads.emplace_back([&tokenizer, unit] {
      const std::string text = repeated(unit, (1 << 20) / std::string_view(unit).size());
      CHECK((tokenizer.decode(tokenizer.encode(text)) == to_nfc(text)));
    });
  }
}

TEST_CASE("a conversation that comes back has the same tokens") {
  const Tokenizer tokenizer(small_vocabulary());
  MarkedText text;
  for (int turn = 0; turn < 6; ++turn) {
    text.append("<|user|>" + repeated("aaa b", 1000 + 5 * (turn % 3)));
    CHECK(tokenizer.encode(text) == tokenizer.encode(text.str()));
  }
}

TEST_CASE("passages stay for as long as they are used, and no longer") {
  const auto passage = [](char letter) { return std::string(PassageCache::kMaxPassageBytes, letter); };
  PassageCache cache;
  Ids ids;
  for (char letter = 'a'; letter <= 'z'; ++letter) {
    cache.put(passage(letter), Ids{letter});
    CHECK(cache.append(passage('a'), ids));
  }
  CHECK(!cache.append(passage('b'), ids));
  CHECK(ids == Ids(26, 'a'));
}

TEST_CASE("a stream holds back partial characters and replaces invalid ones") {
  Utf8Stream stream;
  CHECK(stream.push("a\xF0\x9F") == "a");
  CHECK(stream.push("\x98").empty());
  CHECK(stream.push("\x80\xE2\x82") == "😀");
  CHECK(stream.push("b\xC0\xAF\xED\xA0\x80\xF4\x90\xE0\x9F\xC3") == "\uFFFDb" + repeated("\uFFFD", 9));
  CHECK(stream.finish() == "\uFFFD");
  CHECK(stream.finish().empty());

  CHECK(rc::check("chunks are valid, and do not depend on the portions", [] {
    const auto portion =
        rc::gen::container<std::string>(rc::gen::elementOf(std::string("a\x80\x9F\xBF\xC3\xE0\xED\xF0")));
    Utf8Stream parts;
    std::string bytes;
    std::string chunks;
    for (const std::string& next : *rc::gen::container<std::vector<std::string>>(rc::gen::resize(3, portion))) {
      bytes += next;
      const std::string chunk = parts.push(next);
      require_utf8(chunk, "a chunk");
      chunks += chunk;
    }
    Utf8Stream whole;
    RC_ASSERT(whole.push(bytes) == chunks);
    RC_ASSERT(whole.finish() == parts.finish());
  }));
}

TEST_CASE("no operation turns a message's text into a control token") {
  for (const std::string expression : {"m",
                                       "'' + m ~ ''",
                                       "m[:99]",
                                       "m[::-1][::-1]",
                                       "m|trim",
                                       "m.split('x')[0]",
                                       "m.rsplit()[0]",
                                       "m|replace('x', '')",
                                       "'x'.replace('x', m)",
                                       "m|tojson",
                                       "{1: [m]}",
                                       "m|upper|lower",
                                       "m|list|join",
                                       "'%s' % m",
                                       "'{}'.format(m)",
                                       "m|indent",
                                       "m * 1",
                                       "strftime_now(m)",
                                       "'<|im_' + m[5:]",
                                       "m[:1] + '|im_end|>'"}) {
    CAPTURE(expression);
    const std::string source = "{% macro f(m) %}{{ " + expression + " }}{% endmacro %}";
    CHECK(added_tokens(source + "{{ f(m) }}", "assistant", "<|im_end|>").empty());
    CHECK(added_tokens(source + "{{ f(eos_token) }}", "assistant", "") == Ids{kTurnEnd});
  }
}

TEST_CASE("user-defined markup is a token only in what the model or its operator wrote") {
  CHECK(added_tokens("{{ m }}", "assistant", "<think>") == Ids{kThink});
  CHECK(added_tokens("{{ m }}", "system", "<think>") == Ids{kThink});
  CHECK(added_tokens("{{ m }}", "user", "<think>  ") == Ids{kTwoSpaces});
  CHECK(added_tokens("{{ m }}", "tool", "<think>").empty());
  CHECK(added_tokens("<|{{ messages[0].role }}|>", "user", "") == Ids{kUser});
  CHECK(added_tokens("<|{{ messages[0].role }}|>", "im_end", "").empty());
}

TEST_CASE("a template that passes a limit is told which") {
  const auto render = [](const std::string& source) {
    jinja::Template(source).render({}, {.steps = 1'000'000, .text_bytes = 1 << 16, .memory_bytes = 1 << 20});
  };
  const auto looping = [](const std::string& step) {
    return "{% set n = namespace(x=[], s='ab') %}{% for i in range(9999) %}" + step + "{% endfor %}";
  };
  const std::vector<std::pair<std::string, const char*>> cases = {
      {looping(looping("")), "1000000 steps"},
      {looping("{% set n.s = n.s + n.s %}"), "65536 bytes"},
      {looping("0123456789"), "65536 bytes"},
      {looping("{% set n.x = n.x + [n.s * 99 * 99] %}"), "bytes of memory"},
      {looping("{% set n.x = [n.x] %}"), "100 levels"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "500 levels"},
      {"{{ 2 ** 64 }}", "64 bits"},
      {"{{ " + repeated("(", 50'000) + " }}", "100 levels"},
      {"{{ x" + repeated(".a", 50'000) + " }}", "100 levels"},
      {"{{ " + repeated("not ", 50'000) + "1 }}", "100 levels"},
      {repeated("{% if 1 %}", 50'000), "100 levels"},
      {repeated("ab", 1 << 20), "the limit is 1048576"},
  };
  for (const auto& entry : cases) CHECK_THROWS_WITH_AS(render(entry.first), Contains(entry.second), InvalidInput);
  CHECK_NOTHROW(render("{{ 1" + repeated(" + 1", 50'000) + " }}"));
}

}  // namespace
}  // namespace nibble
