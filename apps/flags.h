// What the commands that run a model share. Each `add_` function binds flags to values that must outlive the parse.
#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>

#include "nibble/nibble.hpp"
#include "progress_bar.h"

namespace nibble {

// Unlike CLI11's own binding, takes an empty text as given.
CLI::Option* add_text_flag(CLI::App& command, const std::string& name, std::optional<std::string>& text,
                           const std::string& description);

CLI::Option* add_device_flag(CLI::App& command, const std::string& name, std::string& device,
                             const std::string& description);

// --device, --threads, --activations, --kv-bits, --card and --route.
void add_backend_flags(CLI::App& command, SessionOptions& options);

// Those, --ctx-size, --chunk-size and the --draft flags. The log becomes standard error.
void add_session_flags(CLI::App& command, SessionOptions& options);

void add_census_flag(CLI::App& command, SessionOptions& options);

CLI::Option* add_model_argument(CLI::App& command, std::string& source);

void add_sampling_flags(CLI::App& command, SamplingOptions& flags);

// A file or pipe of text, without a byte-order mark, and with a line feed for every kind of line break.
std::string read_text(const std::string& path);

}  // namespace nibble
