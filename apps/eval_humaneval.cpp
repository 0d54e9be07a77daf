// HumanEval+ is in python/nibble_eval. These subcommands of `eval` hand the process over to it.
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "commands.h"
#include "core/error.h"

namespace nibble {
namespace {

// Beside the libraries that the program ships, in a build folder or under a prefix.
std::string find_scripts() {
  const std::filesystem::path home = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  for (const char* folder : {"lib", "../lib/nibble"}) {
    if (is_directory(home / folder / "nibble_eval")) return home / folder;
  }
  throw Error("{} lacks lib/nibble_eval; build or install nibble again", home.string());
}

void hand_over(const CLI::App& command) {
  const char* chosen = std::getenv("NIBBLE_PYTHON");
  // The scripts take the current folder's place on the path, so that its files cannot stand in for Python's modules.
  std::vector<std::string> words = {
      chosen ? chosen : "python3",

      "-B",
      "-c",
      "import sys; sys.path[0] = sys.argv.pop(1); from nibble_eval.commands import main; main()",
      find_scripts(),
      command.get_name()};
  for (const std::string& word : command.remaining()) words.push_back(word);
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  execvp(arguments.front(), arguments.data());
  throw Error("cannot run {}: {}; install Python 3.10 or newer, or name it in NIBBLE_PYTHON", words.front(),
              std::strerror(errno));
}

}  // namespace

void add_humaneval_commands(CLI::App& eval) {
  for (const auto& [name, description] : {std::pair{"humaneval", "Run HumanEval+ against an OpenAI endpoint"},
                                          {"grade", "Grade such a run again, or the tasks' own solutions"},
                                          {"compare", "Compare two such runs, task by task"}}) {
    CLI::App& command = *eval.add_subcommand(name, description)->prefix_command();
    command.set_help_flag();
    command.callback([&command] { hand_over(command); });
  }
}

}  // namespace nibble
