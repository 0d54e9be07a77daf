#include <fmt/ranges.h>

#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "api/hub_options.h"
#include "commands.h"
#include "io/file.h"
#include "io/json.h"
#include "models/open.h"
#include "progress_bar.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace nibble {
namespace {

struct TokenizeOptions {
  std::string model;
  std::string text;
  std::optional<std::string> file;
  std::optional<std::string> messages;
  std::optional<std::string> chat_template;
  bool render = false;
};

// Line breaks and control characters stay as they are, so that any text can be put to the tokenizer.
std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

Vocabulary open_vocabulary(const std::string& source) {
  const size_t slash = source.rfind('/');
  if (source.substr(slash + 1) == "tokenizer.json") {
    return read_huggingface_vocabulary(slash == std::string::npos ? "." : source.substr(0, slash));
  }
  const Checkpoint checkpoint = open_checkpoint(source, hub_options_from_environment(), progress_bar());
  return naming(source, [&] { return read_vocabulary(checkpoint.metadata); });
}

nlohmann::ordered_json read_variables(const std::string& path) {
  const Bytes bytes = map_file(path);
  auto variables = naming(path, [&] { return parse_ordered_json(bytes.text()); });
  if (variables.is_array()) variables = {{"messages", std::move(variables)}};
  if (variables.is_object()) variables.emplace("add_generation_prompt", true);
  return variables;
}

void tokenize(const TokenizeOptions& options) {
  Vocabulary vocabulary = open_vocabulary(options.model);
  std::vector<int32_t> ids;
  if (options.messages) {
    if (options.chat_template) vocabulary.chat_template = map_file(*options.chat_template).text();
    const MarkedText prompt = ChatTemplate(vocabulary).render(read_variables(*options.messages));
    if (options.render) return fmt::print("{}", prompt.str());
    ids = Tokenizer(vocabulary).encode(prompt);
  } else if (options.file) {
    ids = Tokenizer(vocabulary).encode_document(without_byte_order_mark(map_file(*options.file).text()));
  } else {
    ids = Tokenizer(vocabulary).encode_document(options.text);
  }
  fmt::print("{}\n", ids);
}

}  // namespace

void add_tokenize_command(CLI::App& app) {
  const auto options = std::make_shared<TokenizeOptions>();
  CLI::App* command = app.add_subcommand("tokenize", "Print the token ids of a text or a conversation as a JSON list");
  command
      ->add_option("MODEL", options->model, "A GGUF file, a Hugging Face folder or its tokenizer.json, or a hub name")
      ->required();
  CLI::App* input = command->add_option_group("Input")->require_option(1);
  input->add_option("-p,--prompt", options->text, "Raw text, after the BOS token if the model wants one");
  input->add_option("-f,--file", options->file, "A UTF-8 file of raw text")->type_name("FILE");
  CLI::Option* messages = input->add_option(
      "--messages", options->messages, "A JSON file: a list of messages, or an object of the template's variables");
  messages->type_name("FILE");
  command->add_option("--template", options->chat_template, "A Jinja file to use instead of the model's chat template")
      ->type_name("FILE")
      ->needs(messages);
  command->add_flag("--render", options->render, "Print the prompt's text instead of its ids")->needs(messages);
  command->callback([options] { tokenize(*options); });
}

}  // namespace nibble
