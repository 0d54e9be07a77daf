#include "text/grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <system_error>
#include <thread>
#include <unordered_map>

#include "core/error.h"
#include "io/json.h"
#include "text/time_limits.h"

namespace {

// xgrammar warns when it ignores a part of a grammar. This is the latest warning on this thread.
thread_local std::string ignored_part;

}  // namespace

// The library is built to call these in place of its own logging.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw nibble::InvalidInput("{}", message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& message) {
  // Where it cannot prove the options of a oneOf distinct, it takes any of them. Tagged unions are written that way.
  if (message.find("oneOf") == std::string::npos) ignored_part = message;
}

}  // namespace xgrammar

namespace nibble {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMaxSpaceRun = 32;  // Room for indentation, but not for a model that is stuck on white space.
constexpr int kMaxThreads = 8;
constexpr int64_t kCacheBytes = 256 << 20;

// A new grammar is first compiled for a sample of the tokens. All of them then take at most so many times as long.
constexpr int kSampleStride = 32;
constexpr int kTrialSeconds = 2;
constexpr size_t kMaxVerdicts = 4096;

// Most masks take microseconds, but those of an ambiguous grammar take ever longer.
constexpr double kMatchingSeconds = 1;
constexpr double kMatchingSecondsPerCall = 0.01;

// xgrammar passes over these without a warning.
void refuse_ignored_keywords(const Json& schema) {
  static constexpr std::array<std::string_view, 6> kIgnored = {
      "not", "if", "dependentRequired", "dependentSchemas", "uniqueItems", "contains"};
  static constexpr std::array<std::string_view, 4> kNamedSchemas = {"properties", "patternProperties", "$defs",
                                                                    "definitions"};
  static constexpr std::array<std::string_view, 4> kData = {"const", "enum", "default", "examples"};
  if (schema.is_array()) std::ranges::for_each(schema, refuse_ignored_keywords);
  if (!schema.is_object()) return;
  for (const auto& entry : schema.items()) {
    const auto among = [&](const auto& keywords) { return std::ranges::count(keywords, entry.key()) > 0; };
    if (among(kIgnored) && entry.value() != false) {
      throw InvalidInput("the schema keyword \"{}\" cannot be enforced; remove it", entry.key());
    }
    if (among(kNamedSchemas)) {
      std::ranges::for_each(entry.value(), refuse_ignored_keywords);
    } else if (!among(kData)) {
      refuse_ignored_keywords(entry.value());
    }
  }
}

// The functions below write formats of xgrammar's "structural tag" language.

Json schema_format(const Json& schema, const char* style) {
  return {{"type", "json_schema"}, {"json_schema", schema}, {"style", style}, {"max_whitespace_cnt", kMaxSpaceRun}};
}

Json regex_format(std::string_view pattern) { return {{"type", "regex"}, {"pattern", pattern}}; }

Json any_of(Json formats) { return {{"type", "or"}, {"elements", std::move(formats)}}; }

Json text_format(const Constraint& constraint) {
  if (constraint.kind == Constraint::kRegex) return regex_format(constraint.source);
  if (constraint.kind == Constraint::kGbnf) return {{"type", "grammar"}, {"grammar", constraint.source}};
  const Json source = parse_ordered_json(constraint.source);
  if (constraint.kind == Constraint::kSchema) {
    refuse_ignored_keywords(source);
    return schema_format(source, "json");
  }
  Json choices = Json::array();
  for (const Json& choice : source) choices.push_back({{"type", "const_string"}, {"value", choice}});
  return any_of(std::move(choices));
}

Json call_format(const Tool& tool, CallStyle style, bool enforced) {
  if (tool.strict) refuse_ignored_keywords(*tool.parameters);
  const Json schema = enforced ? *tool.parameters : Json{{"type", "object"}, {"additionalProperties", true}};
  const auto tag = [&](const std::string& begin, const char* content_style, const char* end) -> Json {
    return {{"type", "tag"}, {"begin", begin}, {"content", schema_format(schema, content_style)}, {"end", end}};
  };
  if (style == CallStyle::kXml) {
    return tag("<tool_call>\n<function=" + tool.name + ">\n", "qwen_xml", "</function>\n</tool_call>");
  }
  const std::string named = "{\"name\": " + Json(tool.name).dump();
  if (style == CallStyle::kBareJson) return tag(named + ", \"parameters\": ", "json", "}");
  return tag("<tool_call>\n" + named + ", \"arguments\": ", "json", "}\n</tool_call>");
}

Json answer_format(const GrammarRules& rules) {
  if (rules.tools.empty()) return text_format(rules.text.value());
  Json tags = Json::array();
  for (const Tool& tool : rules.tools) {
    tags.push_back(call_format(tool, rules.style, tool.strict || rules.requires_call));
  }
  const bool bare = rules.style == CallStyle::kBareJson;
  if (!rules.requires_call && !rules.text && !bare) {
    return {{"type", "triggered_tags"}, {"triggers", Json::array({kCallOpen})}, {"tags", tags}};
  }
  Json calls = {{"type", "tags_with_separator"},
                {"tags", tags},
                {"separator", "\n"},
                {"at_least_one", true},
                {"stop_after_first", rules.single_call}};
  if (rules.requires_call) return calls;
  return any_of(Json::array({calls, rules.text ? text_format(*rules.text) : regex_format(R"([^{\s][\s\S]*)")}));
}

std::string structural_tag(const Json& format) {
  std::string text = Json{{"type", "structural_tag"}, {"format", format}}.dump();
  if (text.size() > GrammarCompiler::kMaxSourceBytes) {
    throw InvalidInput("the grammar takes {} bytes; the limit is {}", text.size(), GrammarCompiler::kMaxSourceBytes);
  }
  return text;
}

void require_enforceable(const Json& format) {
  ignored_part.clear();
  xgrammar::Grammar::FromStructuralTag(structural_tag(format));  // The compiler's cache would hide the warnings.
  if (!ignored_part.empty()) throw InvalidInput("a part cannot be enforced: {}", ignored_part);
}

class GrammarMatcher final : public Matcher {
 public:
  GrammarMatcher(const xgrammar::CompiledGrammar& grammar, int vocabulary)
      : matcher_(grammar), words_(xgrammar::GetBitmaskSize(vocabulary)) {}

  void fill(std::span<uint32_t> mask) override {
    if (std::ssize(mask) < words_) throw Error("a mask of {} words is too short for {}", mask.size(), words_);
    DLTensor tensor{
        .data = mask.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words_};
    timed([&] { return matcher_.FillNextTokenBitmask(&tensor); });
    std::ranges::fill(mask.subspan(words_), 0);
    if (std::ranges::all_of(mask, std::logical_not()))
      throw InvalidInput("no token of this model can meet the grammar");
  }

  bool accept(int32_t token) override {
    return timed([&] { return matcher_.AcceptToken(token); });
  }
  void rewind(int count) override { matcher_.Rollback(count); }

 private:
  bool timed(const auto& call) {
    const double start = thread_cpu_seconds();
    const bool result = call();
    seconds_left_ = std::min(seconds_left_ + kMatchingSecondsPerCall, kMatchingSeconds) - thread_cpu_seconds() + start;
    if (seconds_left_ < 0) throw InvalidInput("the grammar is too slow to follow; make it less ambiguous");
    return result;
  }

  xgrammar::GrammarMatcher matcher_;
  int64_t words_;
  double seconds_left_ = kMatchingSeconds;
};

}  // namespace

struct GrammarCompiler::Tables {
  Tokenizer tokenizer;
  int vocabulary;
  std::once_flag built;  // On first use: it sorts the vocabulary, which most servers never need.
  std::optional<xgrammar::GrammarCompiler> compiler;
  std::optional<xgrammar::TokenizerInfo> sample;
  std::mutex trial_mutex;  // One trial runs at a time.
  std::mutex verdicts_mutex;
  std::unordered_map<size_t, bool> verdicts;  // By the hash of the source.

  void build() {
    std::vector<std::string> pieces(tokenizer.real_token_count());
    for (int32_t id = 0; id < std::ssize(pieces); ++id) pieces[id] = answer_piece(tokenizer, id);
    const std::vector<int32_t> stops(tokenizer.stop_tokens().begin(), tokenizer.stop_tokens().end());
    const int threads = std::clamp<int>(std::thread::hardware_concurrency() / 2, 1, kMaxThreads);
    compiler.emplace(xgrammar::TokenizerInfo(pieces, xgrammar::VocabType::RAW, vocabulary, stops), threads,
                     /*cache_enabled=*/true, kCacheBytes);
    std::vector<std::string> sampled;
    for (size_t id = 0; id < pieces.size(); id += kSampleStride) sampled.push_back(pieces[id]);
    sample.emplace(sampled, xgrammar::VocabType::RAW, vocabulary);  // A grammar may name any token by its id.
  }

  // xgrammar cannot be interrupted, and a few bytes of source can keep it busy for hours.
  bool is_quick(const std::string& source) {
    const size_t hash = std::hash<std::string>()(source);
    if (const std::optional<bool> known = verdict(hash)) return *known;
    const std::lock_guard turn(trial_mutex);
    if (const std::optional<bool> known = verdict(hash)) return *known;
    const bool quick = finishes_within(
        kTrialSeconds, [&] { xgrammar::GrammarCompiler(sample.value(), 1).CompileStructuralTag(source); });
    const std::lock_guard lock(verdicts_mutex);
    if (verdicts.size() == kMaxVerdicts) verdicts.clear();
    return verdicts[hash] = quick;
  }

  std::optional<bool> verdict(size_t hash) {
    const std::lock_guard lock(verdicts_mutex);
    const auto found = verdicts.find(hash);
    return found == verdicts.end() ? std::nullopt : std::optional(found->second);
  }
};

GrammarCompiler::GrammarCompiler(Tokenizer tokenizer, int vocabulary)
    : tables_(new Tables{std::move(tokenizer), vocabulary}) {}

GrammarCompiler::~GrammarCompiler() = default;

std::unique_ptr<Matcher> GrammarCompiler::compile(const GrammarRules& rules) const {
  try {
    const std::string source = structural_tag(answer_format(rules));
    std::call_once(tables_->built, &Tables::build, tables_.get());
    if (!tables_->is_quick(source)) {
      throw InvalidInput(
          "the grammar would take too long to compile; use fewer different bounds on lengths and repetitions, such as "
          "maxLength, or fewer properties");
    }
    if (rules.text) require_enforceable(text_format(*rules.text));
    for (const Tool& tool : rules.tools) {
      if (tool.strict) require_enforceable(schema_format(*tool.parameters, "json"));
    }
    auto matcher =
        std::make_unique<GrammarMatcher>(tables_->compiler->CompileStructuralTag(source), tables_->vocabulary);
    // A grammar that nothing can begin is refused now, not in the middle of a job.
    std::vector<uint32_t> first_tokens(xgrammar::GetBitmaskSize(tables_->vocabulary));
    matcher->fill(first_tokens);
    return matcher;
  } catch (const std::system_error&) {
    throw;
  } catch (const std::exception& error) {  // xgrammar's JSON reader throws types of its own.
    throw InvalidInput("{}", error.what());
  }
}

std::string_view answer_piece(const Tokenizer& tokenizer, int32_t token) {
  const std::string_view piece = tokenizer.piece(token);
  return tokenizer.type(token) == TokenType::kControl && piece.starts_with("<|") ? "" : piece;
}

}  // namespace nibble
