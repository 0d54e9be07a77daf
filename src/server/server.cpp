#include "server/server.h"

#include <nlohmann/json.hpp>
#include <thread>

#include "server/chat_page.h"
#include "server/generation.h"
#include "server/ids.h"
#include "server/status.h"

namespace nibble::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kStopPoll = 20ms;
constexpr auto kFaultNotice = 1s;  // For which /health reports a fault before the server ends.
constexpr int kAnthropicOverloaded = 529;

enum class Phase { kLoading, kServing, kDraining };

struct Route {
  std::string_view method;
  std::string_view path;  // One that ends in '*' takes any rest.
  std::function<HttpResponse(const HttpRequest& request, std::string_view rest)> handle;
  bool open = false;  // Needs neither a key nor the model.
};

HttpResponse json_response(const Json& body, int status = 200) { return {.status = status, .body = dump(body)}; }

Json read_json(const HttpRequest& request) {
  std::optional<std::string> body = request.read_body();
  if (!body) {
    throw ApiError(413, "the request broke off, or is larger than " + std::to_string(kMaxBodyBytes >> 20) + " MiB");
  }
  return parse_body(std::move(*body));
}

HttpResponse chat_page() {
  return {.body = kChatPage,
          .content_type = "text/html; charset=utf-8",
          .headers = {{"Content-Security-Policy",
                       "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
                       "connect-src 'self'; frame-ancestors 'none'"}}};
}

}  // namespace

class Server::Router {
 public:
  Router(const Vocabulary& vocabulary, const Tokenizer& tokenizer, Settings options)
      : access_(options.access), site_(vocabulary, tokenizer, std::move(options)) {
    add_generation_routes();
    add_status_routes();
    http_.emplace(site_.options.access.host, site_.options.port, std::bind_front(&Router::handle, this));
    const std::string& host = site_.options.access.host;
    url_ = "http://" + (host.find(':') == std::string::npos ? host : "[" + host + "]") + ":" +
           std::to_string(http_->port());
  }

  const std::string& url() const { return url_; }

  void run(Service& service, const std::function<bool()>& stop_requested) {
    site_.service = &service;
    phase_ = Phase::kServing;
    while (service.healthy() && !stop_requested()) std::this_thread::sleep_for(kStopPoll);
    phase_ = Phase::kDraining;
    if (!service.healthy()) std::this_thread::sleep_for(kFaultNotice);
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(site_.options.drain_seconds);
    while (answering_.use_count() > 1) {
      if (std::chrono::steady_clock::now() >= deadline) site_.abandoned = true;
      std::this_thread::sleep_for(kStopPoll);
    }
    http_.reset();
    if (!service.healthy()) throw DeviceError("the device failed, so the server has stopped");
  }

 private:
  void post(std::string_view path, const std::function<Json(const Field& body)>& answer) {
    routes_.push_back({"POST", path, [answer](const HttpRequest& request, std::string_view) {
                         return json_response(answer(Field(read_json(request))));
                       }});
  }

  void get(std::string_view path, const std::function<Json()>& answer) {
    routes_.push_back(
        {"GET", path, [answer](const HttpRequest&, std::string_view) { return json_response(answer()); }});
  }

  void add_generation_routes() {
    for (const auto& [path, translate] :
         std::initializer_list<std::pair<std::string_view, Translate>>{{"/v1/chat/completions", translate_chat},
                                                                       {"/chat/completions", translate_chat},
                                                                       {"/v1/completions", translate_completions},
                                                                       {"/completion", translate_llama_completion},
                                                                       {"/v1/responses", translate_responses},
                                                                       {"/v1/messages", translate_messages}}) {
      routes_.push_back({"POST", path, [this, translate = translate](const HttpRequest& request, std::string_view) {
                           return generate(request, Field(read_json(request)), translate, site_);
                         }});
    }
    post("/v1/messages/count_tokens", [this](const Field& body) -> Json {
      return {{"input_tokens", site_.tokenizer.encode(render(body, translate_messages)).size()}};
    });
    post("/v1/responses/input_tokens", [this](const Field& body) -> Json {
      return {{"object", "response.input_tokens"},
              {"input_tokens", site_.tokenizer.encode(render(body, translate_responses)).size()}};
    });
    post("/apply-template", [this](const Field& body) -> Json {
      return {{"prompt", render(body, translate_chat).str()}};
    });
    post("/tokenize", [this](const Field& body) { return tokenize(body, site_); });
    post("/detokenize", [this](const Field& body) { return detokenize(body, site_); });
    for (const std::string_view method : {"GET", "DELETE"}) {
      routes_.push_back({method, "/v1/responses/*", std::bind_front(&Router::stored_response, this)});
    }
  }

  void add_status_routes() {
    routes_.push_back({"GET", "/", [](const HttpRequest&, std::string_view) { return chat_page(); }, true});
    for (const std::string_view path : {"/health", "/v1/health"}) {
      routes_.push_back({"GET", path, [this](const HttpRequest&, std::string_view) { return health(); }, true});
    }
    get("/v1/models", [this] { return list_models(site_); });
    get("/v1/models/*", [this] { return describe_model(site_); });
    get("/props", [this] {
      std::vector<std::string> endpoints;
      for (const Route& route : routes_) endpoints.push_back(std::string(route.method).append(" ").append(route.path));
      return describe_server(site_, endpoints);
    });
    routes_.push_back({"GET", "/slots", [this](const HttpRequest& request, std::string_view) {
                         const bool full = site_.service->statistics().running_jobs >= site_.service->limits().slots;
                         if (full && request.parameter("fail_on_no_slot") == "1")
                           throw ApiError(503, "no slot is free");
                         return json_response(list_slots(site_));
                       }});
    routes_.push_back({"GET", "/metrics", [this](const HttpRequest&, std::string_view) {
                         return HttpResponse{.body = prometheus_metrics(site_),
                                             .content_type = "text/plain; version=0.0.4"};
                       }});
  }

  MarkedText render(const Field& body, Translate translate) {
    return site_.prompter.render(translate(body, site_).request).text;
  }

  HttpResponse stored_response(const HttpRequest& request, std::string_view id) {
    if (request.method == "DELETE" && site_.responses.erase(id)) {
      return json_response({{"id", id}, {"object", "response"}, {"deleted", true}});
    }
    if (std::optional<ResponseStore::Entry> entry = site_.responses.find(id))
      return {.body = std::move(entry->response)};
    throw ApiError(404, "no response with that id is stored");
  }

  HttpResponse health() const {
    const Phase phase = phase_;
    if (phase == Phase::kLoading) {
      return json_response({{"error", {{"code", 503}, {"message", "Loading model"}, {"type", "unavailable_error"}}}},
                           503);
    }
    const bool ok = phase == Phase::kServing && site_.service->healthy();
    return json_response({{"status", ok ? "ok" : "unavailable"}}, ok ? 200 : 503);
  }

  const Route* find_route(const HttpRequest& request) const {
    const auto found = std::ranges::find_if(routes_, [&](const Route& route) {
      if (route.method != request.method) return false;
      return route.path.ends_with('*') ? request.path.starts_with(route.path.substr(0, route.path.size() - 1))
                                       : request.path == route.path;
    });
    return found == routes_.end() ? nullptr : &*found;
  }

  HttpResponse dispatch(const HttpRequest& request, const Route* route) {
    access_.check_source(request);
    if (request.method == "OPTIONS") return {.status = 204};
    if (route == nullptr) throw ApiError(404, "there is no such endpoint for this method; GET /props lists them");
    if (route->open) return route->handle(request, "");
    access_.check_key(request);
    const std::shared_ptr<char> answering = answering_;  // Taken before the phase is read, so that `run` waits for it.
    if (phase_ == Phase::kLoading) throw ApiError(503, "Loading model");
    if (phase_ == Phase::kDraining) throw ApiError(503, "the server is shutting down");
    HttpResponse response = route->handle(request, request.path.substr(route->path.size() - 1));
    if (response.stream) {
      response.stream = [answering, stream = std::move(response.stream)](const Send& send) { stream(send); };
    }
    return response;
  }

  HttpResponse handle(const HttpRequest& request) {
    const Route* route = find_route(request);
    const bool anthropic = request.path.starts_with("/v1/messages");
    HttpResponse response;
    try {
      response = dispatch(request, route);
    } catch (const std::exception&) {
      const ApiError error = current_error();
      response = json_response(anthropic ? anthropic_error(error) : openai_error(error), error.status);
      if (anthropic && error.status == 429) response.status = kAnthropicOverloaded;
      if (error.status == 429 || error.status == 503) response.headers.emplace_back("Retry-After", "1");
      // The message may quote the request, so only the status is logged.
      if (route != nullptr && site_.options.log) {
        site_.options.log(std::string(route->path) + ": status " + std::to_string(response.status));
      }
    }
    response.headers.emplace_back(anthropic ? "request-id" : "x-request-id", random_id("req_"));
    response.headers.emplace_back("X-Content-Type-Options", "nosniff");
    access_.add_cors_headers(request, response);
    return response;
  }

  Access access_;
  Site site_;
  std::vector<Route> routes_;
  std::atomic<Phase> phase_ = Phase::kLoading;
  const std::shared_ptr<char> answering_ = std::make_shared<char>();  // Each request under way holds a copy.
  std::string url_;
  std::optional<HttpServer> http_;
};

Server::Server(const Vocabulary& vocabulary, const Tokenizer& tokenizer, Settings options)
    : router_(std::make_unique<Router>(vocabulary, tokenizer, std::move(options))) {}

Server::~Server() = default;

std::string Server::url() const { return router_->url(); }

void Server::run(Service& service, const std::function<bool()>& stop_requested) {
  router_->run(service, stop_requested);
}

}  // namespace nibble::server
