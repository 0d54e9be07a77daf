#pragma once

#include <optional>
#include <string>

#include "engine/scheduler.h"
#include "engine_flags.h"
#include "server/server.h"

namespace nibble {

struct ServeFlags {
  std::string model;
  std::optional<std::string> template_file;
  SamplingOptions sampling;
  EngineOptions engine;
  SchedulerOptions scheduler;
  server::ServerOptions server;
  std::string speculation;  // These two are as other servers name them.
  std::string cache_type;
  std::string ignored;  // The flags of other servers that were given, and mean nothing here.
};

void add_serve_flags(CLI::App& command, ServeFlags& flags);

}  // namespace nibble
