#include "text/answer_parser.h"

#include <doctest/doctest.h>
#include <rapidcheck.h>

#include "io/json.h"

namespace nibble {
namespace {

AnswerFormat format_with_tool(Reasoning reasoning = Reasoning::kNone) {
  static const auto kSchema = std::make_shared<const nlohmann::ordered_json>(parse_ordered_json(R"({"properties": {
      "text": {"type": "string"}, "flag": {"type": "boolean"}, "maybe": {"type": ["string", "null"]},
      "mode": {"enum": ["a", "b"]}, "object": {"type": "object"}, "cycle": {"$ref": "#/properties/cycle"}}})"));
  return {.reasoning = reasoning, .tools = {{.name = "f", .parameters = kSchema}}};
}

// One line for each segment.
std::string parse(const AnswerFormat& format, std::string_view text, size_t portion, TextEnd end = TextEnd::kByModel) {
  AnswerParser parser(format);
  std::vector<Segment> segments;
  for (size_t at = 0; at < text.size(); at += portion) parser.push(text.substr(at, portion), segments);
  parser.finish(end, segments);
  std::string lines;
  for (const Segment& segment : segments) {
    lines += (segment.kind == Segment::kReasoning ? "reasoning" : segment.tool) + "[" + segment.text + "]";
  }
  return lines;
}

std::string argument(const std::string& key, const std::string& value) {
  const std::string call = "<function=f>\n<parameter=" + key + ">\n" + value + "\n</parameter>\n</function>";
  return parse(format_with_tool(), "<tool_call>\n" + call + "\n</tool_call>", 1);
}

TEST_CASE("a value takes its declared type, or stays text") {
  CHECK(argument("text", "\n  true \n") == R"(f[{"text":"\n  true \n"}])");
  CHECK(argument("flag", " False") == R"(f[{"flag":false}])");
  CHECK(argument("flag", "1") == R"(f[{"flag":"1"}])");
  CHECK(argument("maybe", "null") == R"(f[{"maybe":null}])");
  CHECK(argument("maybe", "12") == R"(f[{"maybe":"12"}])");
  CHECK(argument("mode", " a ") == R"(f[{"mode":"a"}])");
  CHECK(argument("object", "{\"z\": None, \"a\": \"True\n\"}") == R"(f[{"object":{"z":null,"a":"True\n"}}])");
  CHECK(argument("cycle", "1") == R"(f[{"cycle":1}])");
  CHECK(argument("undeclared", "[1") == R"(f[{"undeclared":"[1"}])");
}

TEST_CASE("a value may hold tags") {
  CHECK(argument("text", "a </parameter> b <tool_call></think>") ==
        R"(f[{"text":"a </parameter> b <tool_call></think>"}])");
}

TEST_CASE("a call survives missing tags only if the model ended it") {
  const AnswerFormat format = format_with_tool();
  const std::string open = "<tool_call>\n<function=f>\n<parameter=text>\na\n";
  CHECK(parse(format, open + "</parameter>\n", 1) == R"(f[{"text":"a"}])");
  CHECK(parse(format, open + "</function>\n</tool_call>", 1) == R"(f[{"text":"a"}])");
  CHECK(parse(format, "See\n<function=f></function>", 1) == "[See]f[{}]");
  CHECK(parse(format, open, 1) == "[" + open + "]");
  CHECK(parse(format, open + "</parameter>\n", 1, TextEnd::kCutOff).empty());
  CHECK(parse(format, open + "</parameter>\n</function>\n</tool", 1, TextEnd::kCutOff) == R"(f[{"text":"a"}])");
  CHECK(parse(format, R"(<tool_call>{"name": "f", "arguments": {"text": "}")", 1, TextEnd::kCutOff).empty());
}

TEST_CASE("reasoning that goes on after a call keeps it") {
  const AnswerFormat format = format_with_tool(Reasoning::kOpen);
  const std::string call = "<tool_call><function=f></function></tool_call>";
  CHECK(parse(format, "a " + call + " b", 1) == "reasoning[a " + call + " b]");
  CHECK(parse(format, "a " + call, 1, TextEnd::kCutOff) == "reasoning[a " + call + "]");
  CHECK(parse(format, "a " + call + "\n" + call + "\n", 1) == "reasoning[a]f[{}]f[{}]");
  CHECK(parse(format, "<function=f><parameter=text>a</think>b", 1) == "reasoning[<function=f><parameter=text>a][b]");
}

TEST_CASE("the portions in which output arrives do not matter") {
  const std::vector<std::string> fragments = {"<think>",
                                              "</think>",
                                              "<tool_call>",
                                              "</tool_call>",
                                              "<function=f>",
                                              "<function=g>",
                                              "</function>",
                                              "<function=f></function>",
                                              "<parameter=text>",
                                              "</parameter>",
                                              R"({"name": "f", "arguments": {}})",
                                              "{",
                                              "\"",
                                              "\\",
                                              "\n",
                                              " ",
                                              std::string(40, ' '),
                                              "<",
                                              "a",
                                              "b",
                                              "\xc3",
                                              "\xa9"};
  CHECK(rc::check([&] {
    for (int trial = 0; trial < 100; ++trial) {
      AnswerFormat format = format_with_tool(static_cast<Reasoning>(*rc::gen::elementOf(std::vector{0, 1, 2})));
      if (*rc::gen::arbitrary<bool>()) format.style = CallStyle::kBareJson;
      if (*rc::gen::arbitrary<bool>()) format.stop_strings = {"ab", "b<", "\n\n", "aab"};
      const TextEnd end = *rc::gen::arbitrary<bool>() ? TextEnd::kByModel : TextEnd::kCutOff;
      std::string text;
      for (int count = trial % 12; count >= 0; --count) text += *rc::gen::elementOf(fragments);
      const std::string whole = parse(format, text, text.size(), end);
      for (const size_t portion : {1, 2, 7}) {
        if (parse(format, text, portion, end) != whole) RC_FAIL(text);
      }
    }
  }));
}

}  // namespace
}  // namespace nibble
