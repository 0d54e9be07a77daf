#include "text/chat_template.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "io/file.h"
#include "text/answer_parser.h"
#include "text/jinja/template.h"
#include "text/utf8.h"

namespace nibble {
namespace {

using Json = nlohmann::ordered_json;
using jinja::Value;

constexpr std::string_view kSubject = "the chat template";
constexpr int kMaxDepth = 64;

// Some templates build a control token around the role, as in '<|' + role + '|>', so these count as their own text.
constexpr std::array<std::string_view, 6> kRoles = {"system", "developer", "user", "assistant", "tool", "ipython"};

Value to_text(std::string_view text, Origin origin) {
  require_utf8(text, "a string of the conversation");
  return MarkedText(text, origin);
}

Value to_value(const Json& json, Origin origin, int depth) {
  if (depth > kMaxDepth) throw InvalidInput("the conversation is nested more than {} deep", kMaxDepth);
  if (json.is_string()) return to_text(json.get_ref<const std::string&>(), origin);
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number()) {
    const bool fits = json.is_number_unsigned() ? json.get<uint64_t>() <= INT64_MAX : json.is_number_integer();
    return fits ? Value(json.get<int64_t>()) : Value(json.get<double>());
  }
  if (json.is_array()) {
    jinja::Values items;
    for (const Json& item : json) items.push_back(to_value(item, origin, depth + 1));
    return items;
  }
  if (!json.is_object()) return jinja::None{};
  jinja::Entries entries;
  for (const auto& entry : json.items()) {
    entries.emplace_back(to_text(entry.key(), origin), to_value(entry.value(), origin, depth + 1));
  }
  return entries;
}

Value to_message(const Json& json) {
  if (!json.contains("role") || !json["role"].is_string()) {
    throw InvalidInput("each message must be an object with a \"role\" string");
  }
  const auto& role = json["role"].get_ref<const std::string&>();
  const bool authored = role == "system" || role == "developer" || role == "assistant";
  jinja::Entries entries = to_value(json, authored ? Origin::kAuthor : Origin::kOutside, 2).mapping();
  if (std::find(kRoles.begin(), kRoles.end(), role) != kRoles.end())
    jinja::set_entry(entries, "role", MarkedText(role));
  return entries;
}

std::optional<std::string> spelling(const Vocabulary& vocabulary, std::optional<int32_t> id) {
  return id ? std::optional(vocabulary.tokens.at(*id)) : std::nullopt;
}

// Some templates open the reasoning themselves, so only its end is sure to be there.
Json message_json(const ChatMessage& message, bool takes_reasoning) {
  const std::string_view text = message.content;
  const size_t close = takes_reasoning && message.role == "assistant" ? text.find(kThinkClose) : std::string_view::npos;
  if (close == std::string_view::npos) return {{"role", message.role}, {"content", text}};
  const size_t begin = text.starts_with(kThinkOpen) ? kThinkOpen.size() : 0;
  const size_t answer = std::min(text.find_first_not_of('\n', close + kThinkClose.size()), text.size());
  return {{"role", message.role},
          {"reasoning_content", text.substr(begin, close - begin)},
          {"content", text.substr(answer)}};
}

}  // namespace

ChatTemplate::ChatTemplate(const Vocabulary& vocabulary)
    : bos_token_(spelling(vocabulary, vocabulary.bos)),
      eos_token_(spelling(vocabulary, vocabulary.eos)),
      takes_reasoning_(vocabulary.chat_template.find("reasoning_content") != std::string::npos) {
  if (vocabulary.chat_template.empty()) {
    throw InvalidInput("the model has no chat template, so it can only continue raw text");
  }
  template_ = naming(kSubject, [&] { return std::make_shared<jinja::Template>(vocabulary.chat_template); });
}

MarkedText ChatTemplate::render(const Json& variables) const {
  if (!variables.contains("messages") || !variables["messages"].is_array()) {
    throw InvalidInput("a conversation must have a list of \"messages\"");
  }
  jinja::Values messages;
  for (const Json& message : variables["messages"]) messages.push_back(to_message(message));

  // Of two entries with one name, the template sees the first.
  jinja::Entries entries = {{"messages", std::move(messages)}};
  if (bos_token_) entries.emplace_back("bos_token", to_text(*bos_token_, Origin::kTemplate));
  if (eos_token_) entries.emplace_back("eos_token", to_text(*eos_token_, Origin::kTemplate));
  for (const auto& entry : variables.items()) {
    if (entry.key() == "messages") continue;
    entries.emplace_back(MarkedText(entry.key()), to_value(entry.value(), Origin::kOutside, 1));
  }
  entries.emplace_back("tools", jinja::None{});
  entries.emplace_back("documents", jinja::None{});
  entries.emplace_back("add_generation_prompt", false);
  return naming(kSubject, [&] { return template_->render(entries); });
}

MarkedText ChatTemplate::render_prompt(std::span<const ChatMessage> messages,
                                       std::optional<bool> enable_thinking) const {
  Json variables = {{"messages", Json::array()}, {"add_generation_prompt", true}};
  for (const ChatMessage& message : messages) variables["messages"].push_back(message_json(message, takes_reasoning_));
  if (enable_thinking) variables["enable_thinking"] = *enable_thinking;
  return render(variables);
}

}  // namespace nibble
