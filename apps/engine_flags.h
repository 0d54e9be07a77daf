// What the commands that run a model share. Each `add_` function binds flags to values that must outlive the parse.
#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>

#include "api/options.h"
#include "bench/census.h"
#include "progress_bar.h"

namespace nibble {

// Unlike CLI11's own binding, takes an empty text as given.
CLI::Option* add_text_flag(CLI::App& command, const std::string& name, std::optional<std::string>& text,
                           const std::string& description);

void add_device_flag(CLI::App& command, const std::string& name, Device& device, const std::string& description);

// --device, --threads, --activations, --kv-bits and --route.
void add_backend_flags(CLI::App& command, Device& device, BackendOptions& options);

// Those, --ctx-size, --chunk-size and the --draft flags, whose default becomes `auto`.
void add_engine_flags(CLI::App& command, EngineOptions& options);

// --census: the engine times every operator, and `census` comes to hold the counts.
void add_census_flag(CLI::App& command, EngineOptions& options, std::optional<Census>& census);
void print_census(const std::optional<Census>& census);

CLI::Option* add_model_argument(CLI::App& command, std::string& source);

void add_sampling_flags(CLI::App& command, SamplingOptions& flags);

std::string_view draft_name(DraftKind kind);

// Reports the device and the memory plan on standard error.
Engine start_engine(const Model& model, const EngineOptions& options);

// A file or pipe of text, without a byte-order mark, and with a line feed for every kind of line break.
std::string read_text(const std::string& path);

}  // namespace nibble
