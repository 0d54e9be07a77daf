#pragma once

#include <string>

#include "nibble/server.hpp"
#include "server/http.h"

namespace nibble::server {

// Who may use the server. A page in the user's browser can reach loopback too: from its own origin, or by pointing its
// own name there. So both the Origin and the Host header are checked.
class Access {
 public:
  // Throws InvalidInput for options that would open the server to a network unasked.
  explicit Access(AccessOptions options);

  // Each throws ApiError.
  void check_source(const HttpRequest& request) const;
  void check_key(const HttpRequest& request) const;

  // Lets a permitted origin read the response.
  void add_cors_headers(const HttpRequest& request, HttpResponse& response) const;

 private:
  bool permits(const std::string& origin) const;

  AccessOptions options_;
};

}  // namespace nibble::server
