#include "server/generation.h"

#include <fmt/format.h>

#include <algorithm>

#include "server/ids.h"
#include "server/steering.h"

namespace nibble::server {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kDisconnectPoll(20);

ApiError client_gone() { return {499, "the client closed the connection"}; }

// Those that the answer may call. A choice that only a hosted tool could meet is dropped with that tool.
std::vector<Tool> callable_tools(Request& request) {
  if (request.tool_choice == ToolChoice::kNone) return {};
  if (request.tool_choice == ToolChoice::kAuto) return request.tools;
  std::vector<Tool> tools = request.tools;
  if (!request.required_tool.empty()) {
    std::erase_if(tools, [&](const Tool& tool) { return tool.name != request.required_tool; });
  }
  if (!tools.empty()) return tools;
  if (!request.has_hosted_tools) {
    throw ApiError(400, "`tool_choice` requires a tool that `tools` does not declare", "", "tool_choice");
  }
  request.tool_choice = ToolChoice::kAuto;
  return request.tools;
}

std::unique_ptr<Matcher> compile_grammar(const Request& request, const Prompt& prompt, const AnswerFormat& format,
                                         const Site& site) {
  const bool requires_call = request.tool_choice == ToolChoice::kRequired;
  if (!request.constraint && !requires_call && std::ranges::none_of(format.tools, &Tool::strict)) return nullptr;
  const std::string field = request.constraint ? request.constraint_field : requires_call ? "tool_choice" : "tools";
  try {
    if (prompt.continues_answer && field != "tools") throw InvalidInput("the last message is an answer to continue");
    return site.grammars.compile({.text = request.constraint,
                                  .tools = format.tools,
                                  .style = format.style,
                                  .requires_call = requires_call,
                                  .single_call = format.single_call || !request.required_tool.empty()});
  } catch (const InvalidInput& error) {
    throw ApiError(400, fmt::format("`{}` cannot be used: {}", field, error.what()), "", field);
  }
}

// Clients compact their history only if they recognise the code or the words.
void require_room(size_t prompt_tokens, int context) {
  if (prompt_tokens <= static_cast<size_t>(context)) return;
  ApiError error(400,
                 fmt::format("This model's maximum context length is {} tokens, but the prompt has {}; shorten it",
                             context, prompt_tokens),
                 "context_length_exceeded");
  error.prompt_tokens = static_cast<int64_t>(prompt_tokens);
  error.context = context;
  throw std::move(error);
}

std::unique_ptr<Exchange> submit(Request request, const Field& body, Site& site) {
  const Settings& options = site.options;
  const Prompt prompt = request.raw_prompt ? Prompt() : site.prompter.render(request);
  Job job{.prompt = request.raw_prompt ? std::move(*request.raw_prompt) : site.tokenizer.encode(prompt.text),
          .stop_tokens = request.stop_tokens,
          .use_cache = request.use_cache,
          .logprobs = request.likeliest.has_value(),
          .likeliest = request.likeliest.value_or(0)};
  require_room(job.prompt.size(), site.service->limits().context);
  job.turn_ends = find_turn_ends(job.prompt, site.tokenizer);
  if (const int limit = request.max_tokens.value_or(options.max_tokens); limit >= 0) job.max_tokens = limit;

  const bool answers_at_once = !request.raw_prompt && prompt.reasoning == Reasoning::kNone;
  Sampling defaults = answers_at_once ? options.sampling_without_thinking : options.sampling;
  const uint64_t random_seed = random_number();
  defaults.seed = options.seed.value_or(random_seed);
  job.sampling = read_sampling(body, defaults, static_cast<int>(job.prompt.size()), random_seed);

  AnswerFormat format{.reasoning = prompt.reasoning,
                      .tools = callable_tools(request),
                      .style = site.prompter.traits().style,
                      .single_call = request.single_call || site.prompter.traits().style == CallStyle::kBareJson,
                      .stop_strings = std::move(request.stop_strings)};
  std::unique_ptr<Matcher> matcher = compile_grammar(request, prompt, format, site);
  if (!request.ignore_eos || matcher) {  // Nothing can follow the end of a grammar.
    std::ranges::copy(site.tokenizer.stop_tokens(), std::back_inserter(job.stop_tokens));
  }
  const int budget = request.thinking.budget.value_or(options.thinking.budget.value_or(-1));
  job.steering = make_steering(site.tokenizer, prompt.reasoning, budget, std::move(matcher));
  return std::make_unique<Exchange>(*site.service, std::move(job), site.tokenizer, std::move(format), request.stream);
}

// A submitted request, on the way to its reply.
class Generation {
 public:
  Generation(const HttpRequest& http, std::unique_ptr<Exchange> exchange, std::unique_ptr<Reply> reply, Site& site)
      : path_(http.path),
        disconnected_(http.disconnected),
        exchange_(std::move(exchange)),
        reply_(std::move(reply)),
        site_(site) {}

  std::string whole() {
    while (!all_.ending) await_news();
    return reply_->whole(all_);
  }

  void stream(const Send& send) {
    const std::chrono::milliseconds longest_silence(site_.options.keep_alive_ms);
    Clock::time_point last_sent = Clock::now();
    try {
      for (std::string events = reply_->begin(); send(events) && !all_.ending;) {
        if (!events.empty()) last_sent = Clock::now();
        const std::optional<Output> news = await_news();
        events = news ? reply_->update(*news, all_) : "";
        if (events.empty() && Clock::now() - last_sent >= longest_silence) events = reply_->keep_alive();
      }
      if (!all_.ending) throw client_gone();
    } catch (const std::exception&) {
      const ApiError error = current_error();
      log(fmt::format("{}: status {} in the stream", path_, error.status));
      send(reply_->fail(error));
    }
  }

 private:
  // Returns soon, with or without any.
  std::optional<Output> await_news() {
    if (site_.abandoned) throw ApiError(503, "the server is shutting down");
    std::optional<Output> news = exchange_->wait(kDisconnectPoll);
    if (disconnected_()) throw client_gone();
    if (!news) return news;
    if (news->ending == Ending::kFailed) throw ApiError(500, news->detail);
    all_.append(*news);
    if (all_.ending) log_result();
    return news;
  }

  void log(const std::string& line) const {
    if (site_.options.log) site_.options.log(line);
  }

  void log_result() const {
    const JobProgress& progress = all_.progress;
    const double seconds = progress.decode_ms / 1000;
    log(fmt::format("{}: prompt of {} tokens, {} cached, in {:.0f} ms; {} generated at {:.1f} tok/s", path_,
                    all_.prompt_tokens, progress.cached_tokens, progress.prompt_ms, progress.generated_tokens,
                    ratio(std::max(progress.generated_tokens - 1, 0), seconds)));
    if (progress.draft_rounds == 0) return;
    // Lucebox's benchmark scripts parse this line.
    log(fmt::format(
        "[spec-decode] tokens={} time={:.3f} s speed={:.2f} tok/s steps={} accepted={}/{} ({:.1f}%) avg_commit={:.2f}",
        progress.generated_tokens, seconds, ratio(progress.generated_tokens, seconds), progress.draft_rounds,
        kept_positions(progress), round_positions(progress),
        100 * ratio(kept_positions(progress), round_positions(progress)),
        ratio(progress.generated_tokens, progress.draft_rounds)));
  }

  std::string path_;
  std::function<bool()> disconnected_;
  std::unique_ptr<Exchange> exchange_;
  std::unique_ptr<Reply> reply_;
  Site& site_;
  Output all_;
};

}  // namespace

HttpResponse generate(const HttpRequest& http, const Field& body, Translate translate, Site& site) {
  auto [request, reply] = translate(body, site);
  const bool streamed = request.stream;
  HttpResponse events{.content_type = "text/event-stream",
                      .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}}};
  std::unique_ptr<Exchange> exchange;
  try {
    exchange = submit(std::move(request), body, site);
  } catch (const ApiError& error) {
    if (!streamed || !error.overflows() || !reply->streams_overflow()) throw;
    events.body = reply->fail(error);
    return events;
  }
  const auto generation = std::make_shared<Generation>(http, std::move(exchange), std::move(reply), site);
  if (!streamed) return {.body = generation->whole()};
  events.stream = [generation](const Send& send) { generation->stream(send); };
  return events;
}

ApiError current_error() {
  try {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (const InvalidInput& error) {
    return {400, error.what()};
  } catch (const QueueFull& error) {
    return {429, error.what(), "server_overloaded"};
  } catch (const DeviceError& error) {
    return {503, error.what()};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

}  // namespace nibble::server
