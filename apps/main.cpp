#include <fmt/base.h>

#include <cstdio>
#include <exception>

#include "commands.h"
#include "core/config.h"
#include "core/error.h"

int main(int argc, char** argv) {
  CLI::App app("Runs language models whose weights take 2 to 4.5 bits.", "nibble");
  app.set_version_flag("--version", NIBBLE_VERSION);
  app.require_subcommand(1);
  nibble::add_run_command(app);
  nibble::add_serve_command(app);
  nibble::add_inspect_command(app);
  nibble::add_tokenize_command(app);
  nibble::add_quantize_command(app);
  nibble::add_synth_command(app);
  nibble::add_bench_instruments(nibble::add_bench_command(app));
  nibble::add_humaneval_commands(nibble::add_eval_command(app));
  nibble::add_selftest_command(app);
  try {
    const std::vector<std::string> arguments = nibble::respell_serve_flags({argv + 1, argv + argc});
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
    if (std::fflush(stdout) != 0 || std::ferror(stdout)) throw nibble::Error("cannot write to standard output");
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  } catch (const std::exception& error) {
    fmt::print(stderr, "nibble: {}\n", error.what());
    return 1;
  }
}
