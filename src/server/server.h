#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/service.h"
#include "server/access.h"
#include "server/request.h"
#include "text/tokenizer.h"

namespace nibble::server {

// The public ServerOptions, resolved for a model.
struct Settings {
  AccessOptions access;
  int port = 8080;  // 0 takes any that is free.
  std::string model_name;
  std::string model_path;
  std::string drafter;  // Its kind or name, for /props.

  // For what a request leaves out.
  Sampling sampling;
  Sampling sampling_without_thinking;  // For an answer in a conversation that begins without reasoning.
  std::optional<uint64_t> seed;
  int max_tokens = -1;  // Negative for none.
  Thinking thinking;

  int keep_alive_ms = 5000;  // The longest silence in a stream.
  int drain_seconds = 30;    // How long running requests may take once the server is to stop.

  Log log;  // Called from many threads, and never with a client's text.
};

// Listens from its construction on, and says that the model is loading until `run` is called.
class Server {
 public:
  // Throws InvalidInput for an unsafe or taken address, and for a malformed chat template.
  Server(const Vocabulary& vocabulary, const Tokenizer& tokenizer, Settings options);
  ~Server();

  std::string url() const;

  // Serves until `stop_requested`, which is polled, and then lets the running requests finish. If the service fails it
  // does the same, and throws DeviceError. Call it once.
  void run(Service& service, const std::function<bool()>& stop_requested);

 private:
  class Router;
  std::unique_ptr<Router> router_;
};

}  // namespace nibble::server
