#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "api/options.h"
#include "api/start_engine.h"
#include "engine/scheduler.h"
#include "io/file.h"
#include "nibble/server.hpp"
#include "server/server.h"

namespace nibble {
namespace {

void check_range(std::string_view option, int64_t value, int64_t most) {
  if (value < 0 || value > most) throw InvalidInput("{} is {}, but must be from 0 to {}", option, value, most);
}

void check_options(const ServerOptions& options) {
  constexpr int kMost = std::numeric_limits<int>::max();
  const server::Access checked(options.access);
  check_range("port", options.port, 65535);
  check_range("parallel", options.parallel, kMaxDecodeRows);
  check_range("queue", options.queue, server::kMaxConnections - kMaxDecodeRows);
  check_range("kv_capacity", options.kv_capacity, kMost);
  check_range("prefix_cache_slots", options.prefix_cache_slots.value_or(0), kMost);
  check_range("cache_ram_bytes", options.cache_ram_bytes.value_or(0), std::numeric_limits<int64_t>::max());
  check_range("drain_seconds", options.drain_seconds, 86400);
  constexpr std::array kEfforts = {"none", "minimal", "low", "medium", "high", "xhigh", "x-high", "max"};
  if (const std::string& effort = options.reasoning_effort;
      !effort.empty() && std::ranges::count(kEfforts, effort) == 0) {
    throw InvalidInput("reasoning_effort is {:?}, but must be one of {}", effort, fmt::join(kEfforts, ", "));
  }
  if (options.chat_template == "") throw InvalidInput("the chat template is empty");
}

server::Thinking thinking_of(const ServerOptions& options) {
  server::Thinking thinking;
  naming("the template variables", [&] { server::read_template_variables(options.template_variables, thinking); });
  if (options.thinking) thinking.enabled = options.thinking;
  if (!options.reasoning_effort.empty()) thinking.effort = options.reasoning_effort;
  if (options.reasoning_budget) thinking.budget = options.reasoning_budget;
  if (options.preserve_reasoning) thinking.variables["preserve_thinking"] = fmt::to_string(*options.preserve_reasoning);
  return thinking;
}

Sampling sampling_without_thinking(const Model& model) {
  // Qwen3.5's files hold only the values for thinking.
  constexpr Sampling kPublished = {.temperature = 0.7F, .top_k = 20, .top_p = 0.8F, .presence_penalty = 1.5F};
  return model.config().architecture == "qwen35" ? kPublished : model.default_sampling();
}

std::string name_of(std::string source) {
  source.erase(source.find_last_not_of('/') + 1).erase(0, source.rfind('/') + 1);
  return source.ends_with(".gguf") ? source.substr(0, source.rfind('.')) : source;
}

}  // namespace

void serve(const std::string& source, const ServerOptions& options, const Progress& progress) {
  // What can be refused comes before the model's download.
  check_options(options);
  const server::Thinking thinking = thinking_of(options);
  EngineOptions engine = engine_options(options.session, progress);
  engine.capacity.serving = {options.parallel, options.kv_capacity, options.prefix_cache_slots,
                             options.cache_ram_bytes};

  const std::shared_ptr<const Model> model = open_model(source, progress);
  const Tokenizer& tokenizer = model->tokenizer();
  Vocabulary vocabulary = read_vocabulary(model->checkpoint().metadata);
  vocabulary.pad(model->config().vocabulary);
  if (options.chat_template) vocabulary.chat_template = *options.chat_template;

  const Log& log = options.session.log;
  server::Server server(
      std::exchange(vocabulary, {}), tokenizer,
      {.access = options.access,
       .port = options.port,
       .model_name = options.model_name.empty() ? name_of(source) : options.model_name,
       .model_path = source,
       .drafter = std::string(engine.draft.kind ? draft_name(*engine.draft.kind) : "auto"),
       .sampling = resolve_sampling(options.sampling, model->default_sampling()),
       .sampling_without_thinking = resolve_sampling(options.sampling, sampling_without_thinking(*model)),
       .seed = options.sampling.seed,
       .max_tokens = options.max_tokens,
       .thinking = thinking,
       .drain_seconds = options.drain_seconds,
       .log = log});
  if (log) log("listening on " + server.url());
  const std::unique_ptr<Service> service =
      make_scheduler(start_engine(*model, engine, log, progress), {.queue = options.queue});
  if (options.on_ready) options.on_ready(server.url());
  server.run(*service, [&] { return options.stop_requested && options.stop_requested(); });
}

}  // namespace nibble
