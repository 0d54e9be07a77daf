// Streams a model's greedy answer to a question.
#include <iostream>
#include <nibble/nibble.hpp>

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: " << argv[0] << " MODEL QUESTION MAX_TOKENS\n";
    return 2;
  }
  const auto model = nibble::open_model(argv[1]);
  nibble::Session session(model);
  session.generate(nibble::chat_prompt(*model, {{"user", argv[2]}}),
                   {.sampling = {.temperature = 0},
                    .max_tokens = std::stoi(argv[3]),
                    .on_text = [](const std::string& text) { std::cout << text << std::flush; }});
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
