// A chat that takes a message a line.
#include <iostream>
#include <nibble/nibble.hpp>

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: " << argv[0] << " MODEL MAX_TOKENS SEED\n";
    return 2;
  }
  const auto model = nibble::open_model(argv[1]);
  nibble::Session session(model);
  const nibble::AnswerOptions options{.sampling = {.seed = std::stoul(argv[3])},
                                      .max_tokens = std::stoi(argv[2]),
                                      .on_text = [](const std::string& text) { std::cout << text << std::flush; }};
  std::vector<nibble::Message> messages;
  for (std::string line; std::getline(std::cin, line);) {
    messages.push_back({"user", line});
    const nibble::Answer answer = session.generate(nibble::chat_prompt(*model, messages), options);
    messages.push_back({"assistant", answer.text});
    std::cout << std::endl;
    std::cerr << "answer: " << answer.tokens.size() << " tokens\n";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
