#pragma once

#include <optional>
#include <string>

#include "flags.h"
#include "nibble/server.hpp"

namespace nibble {

struct ServeFlags {
  std::string model;
  std::optional<std::string> template_file;
  ServerOptions server;
  std::string speculation;  // These two are as other servers name them.
  std::string cache_type;
  std::string ignored;  // The flags of other servers that were given, and mean nothing here.
};

void add_serve_flags(CLI::App& command, ServeFlags& flags);

}  // namespace nibble
