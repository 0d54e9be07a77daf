// Each command adds itself to the program, with a callback that does its work and throws on failure. Results go to
// standard output, and progress to standard error.
#pragma once

#include <CLI/CLI.hpp>

namespace nibble {

void add_run_command(CLI::App& app);
void add_serve_command(CLI::App& app);
void add_inspect_command(CLI::App& app);
void add_tokenize_command(CLI::App& app);
void add_quantize_command(CLI::App& app);
void add_selftest_command(CLI::App& app);
void add_synth_command(CLI::App& app);
CLI::App& add_bench_command(CLI::App& app);  // Returns the command, which takes subcommands.
void add_bench_instruments(CLI::App& bench);
CLI::App& add_eval_command(CLI::App& app);
void add_humaneval_commands(CLI::App& eval);

// Lets `serve` take other servers' command lines. CLI11 cannot tell their -np from -n p, so this comes before it.
std::vector<std::string> respell_serve_flags(std::vector<std::string> arguments);

}  // namespace nibble
