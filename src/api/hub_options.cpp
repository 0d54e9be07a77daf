#include "api/hub_options.h"

#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <string>

namespace nibble {
namespace {

// The first of the variables that is set and not empty.
std::string variable(std::initializer_list<const char*> names, const std::string& otherwise = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return otherwise;
}

std::string path_variable(std::initializer_list<const char*> names, const std::string& otherwise) {
  const std::string path = variable(names, otherwise);
  return path.starts_with("~/") ? variable({"HOME"}, ".") + path.substr(1) : path;
}

bool flag(const char* name) {
  const std::string value = variable({name});
  return std::ranges::any_of(std::initializer_list<const char*>{"1", "on", "yes", "true"},
                             [&](const char* yes) { return strcasecmp(value.c_str(), yes) == 0; });
}

}  // namespace

std::string verdict_folder_from_environment() {
  return path_variable({"XDG_CACHE_HOME"}, "~/.cache") + "/nibble/verdicts";
}

HubOptions hub_options_from_environment() {
  const std::string home = path_variable({"HF_HOME"}, path_variable({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface");
  HubOptions options;
  options.endpoint = variable({"HF_ENDPOINT"}, options.endpoint);
  options.cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home + "/hub");
  options.token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (options.token.empty()) std::ifstream(path_variable({"HF_TOKEN_PATH"}, home + "/token")) >> options.token;
  std::erase_if(options.token, [](unsigned char letter) { return letter <= ' '; });
  options.offline = flag("HF_HUB_OFFLINE");
  options.http_proxy = variable({"http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"});
  options.https_proxy = variable({"https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"});
  options.no_proxy = variable({"no_proxy", "NO_PROXY"});
  const int timeout_seconds = std::atoi(variable({"HF_HUB_DOWNLOAD_TIMEOUT"}).c_str());
  if (timeout_seconds > 0) options.timeout_seconds = timeout_seconds;
  return options;
}

}  // namespace nibble
