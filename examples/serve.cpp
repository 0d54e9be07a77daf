// Serves a model on a free port of this machine, until standard input ends.
#include <atomic>
#include <iostream>
#include <nibble/server.hpp>
#include <thread>

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: " << argv[0] << " MODEL\n";
    return 2;
  }
  static std::atomic<bool> ended = false;
  std::thread([] {
    std::cin.ignore(std::numeric_limits<std::streamsize>::max());
    ended = true;
  }).detach();
  nibble::serve(argv[1], {.port = 0,
                          .session = {.log = [](const std::string& line) { std::cerr << line + "\n"; }},
                          .on_ready = [](const std::string& url) { std::cout << url << std::endl; },
                          .stop_requested = [] { return ended.load(); }});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
