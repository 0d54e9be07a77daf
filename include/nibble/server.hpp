// The HTTP server that `nibble serve` runs. docs/server.md describes it.
#pragma once

#include "nibble/nibble.hpp"

namespace nibble {

struct AccessOptions {
  std::string host = "127.0.0.1";
  std::vector<std::string> keys;     // Any of them will do. With none, none is asked for.
  bool keyless = false;              // Permits an address other than loopback without a key.
  std::vector<std::string> origins;  // Of the web pages that may call the server; "*" stands for all.
  std::vector<std::string> names;    // Further names by which a server on loopback is reached, as through a proxy.
};

struct ServerOptions {
  AccessOptions access;
  int port = 8080;                           // 0 takes any that is free.
  std::string model_name;                    // By default the last part of the source.
  std::optional<std::string> chat_template;  // Jinja text, in place of the model's.

  // Its context is that of one request. Its log also gets a line for each request, from many threads, and never a
  // client's text.
  SessionOptions session;

  // What is left open takes its share of the device's free memory.
  int parallel = 0;                        // Requests that run at once.
  int queue = 256;                         // Those that may wait.
  int kv_capacity = 0;                     // Positions for all requests and the prefix cache together.
  std::optional<int> prefix_cache_slots;   // Snapshots on the device. 0 turns the cache off.
  std::optional<int64_t> cache_ram_bytes;  // For what the cache moves off the device.

  // For what a request leaves out.
  SamplingOptions sampling;
  int max_tokens = -1;  // Negative for none.
  std::optional<bool> thinking;
  std::string reasoning_effort;            // "none", "minimal", "low", "medium", "high", "xhigh" or "max".
  std::optional<int> reasoning_budget;     // Tokens; negative for none.
  std::optional<bool> preserve_reasoning;  // Whether earlier turns' reasoning stays in the prompt.
  std::string template_variables = "{}";   // A JSON object.

  // Both may be empty, and are called on the thread that serves.
  std::function<void(const std::string& url)> on_ready;
  std::function<bool()> stop_requested;  // Polled from then on.
  int drain_seconds = 30;                // How long running requests may take after that.
};

// Listens, loads the model, and serves until it is asked to stop or the device fails. `source` is as for open_model.
// Grammars are tried out in child processes, so the program must not ignore SIGCHLD.
NIBBLE_API void serve(const std::string& source, const ServerOptions& options, const Progress& progress = {});

}  // namespace nibble
