#include "quantize/calibration_text.h"

#include <algorithm>
#include <deque>

#include "core/error.h"
#include "engine/generate.h"
#include "text/chat_template.h"

namespace nibble {
namespace {

constexpr int kWindow = 512;

// clang-format off
constexpr const char* kRequests[] = {
    "Write a Python module that parses a configuration file, with tests.",
    "Explain a surprising result from physics, chemistry or biology in depth.",
    "Make up a hard maths problem and solve it step by step.",
    "Write a short story with dialogue.",
    "Implement a data structure in C++ or Rust and analyse its cost.",
    "Give a detailed account of an event in history, with names and dates.",
    "请详细介绍一个你感兴趣的话题。",
    "Design a JSON API for a shop, and show requests, replies and SQL.",
    "Compare two ideas from philosophy, law or economics.",
    "Show a shell session that finds and fixes a bug in a web application.",
    "Escribe un artículo sobre un viaje. Puis résume-le en français, und dann auf Deutsch.",
    "Plan a week of meals and exercise for me, as a table with advice.",
};
constexpr const char* kOpenings[] = {
    "The", "import", "In 19", "#include <", "Abstract\n\n", "def", "\"", "class", "# ", "/**\n *", "A", "from",
    "Chapter", "function", "On Tuesday,", "\"\"\"", "Theorem", "<!DOCTYPE html>", "I", "He was born in",
};
// clang-format on

int window_length(const Model& model) { return std::min(kWindow, model.config().context); }

// Empty if the model has no template that can render it.
std::vector<int32_t> chat_opening(const Model& model, const char* request) {
  try {
    const ChatMessage message{"user", request};
    return model.tokenizer().encode(model.chat_template().render_prompt({&message, 1}));
  } catch (const InvalidInput&) {
    return {};
  }
}

// How a window starts. Three in eight are chats, where the model allows.
std::vector<int32_t> opening(const Model& model, size_t window) {
  // Mixes the kinds in a short run too, and in a sample of every so many windows.
  constexpr size_t kKinds = std::size(kRequests) + std::size(kOpenings);
  const size_t kind = (window * 13 + window / kKinds) % kKinds;
  std::vector<int32_t> tokens;
  if (kind < std::size(kRequests)) tokens = chat_opening(model, kRequests[kind]);
  if (tokens.empty()) tokens = model.tokenizer().encode_document(kOpenings[kind % std::size(kOpenings)]);
  tokens.resize(std::min<size_t>(tokens.size(), (window_length(model) + 1) / 2));
  return tokens;
}

}  // namespace

Windows cut_windows(const Model& model, std::string_view text, int tokens) {
  const std::vector<int32_t> all = model.tokenizer().encode(text);
  const std::vector<int32_t> start = model.tokenizer().encode_document("");
  Windows windows{window_length(model)};
  const int64_t available = std::ssize(all) / windows.length;
  if (available == 0) {
    throw InvalidInput("the calibration text has {} tokens, less than one window of {}; about {} would be best",
                       all.size(), windows.length, tokens);
  }
  const int64_t count = std::min<int64_t>(available, ceil_div(tokens, windows.length));
  for (int64_t window = 0; window < count; ++window) {
    windows.tokens.insert(windows.tokens.end(), start.begin(), start.end());
    const auto first = all.begin() + window * available / count * windows.length;
    windows.tokens.insert(windows.tokens.end(), first, first + windows.length - std::ssize(start));
  }
  return windows;
}

void generate_windows(const Model& model, Device device, int tokens, const Progress& progress, Windows& windows,
                      const std::function<void()>& keep) {
  // A CPU's products are near their best rate at 16 rows, and each row needs a cache of its own.
  const bool on_gpu = device == Device::kCuda || (device == Device::kAuto && has_gpu());
  windows.length = window_length(model);
  const int kept = windows.count();
  const int count = ceil_div(tokens, windows.length);
  const int width = std::min(count, on_gpu ? kMaxDecodeRows : 16);
  const ServingCapacity jobs{
      .jobs = width, .pool_tokens = width * round_up(windows.length, kPageTokens), .snapshots = 0, .host_bytes = 0};
  Engine engine(model, {.device = device, .capacity = {.context = windows.length, .serving = jobs}}, progress);

  for (int first = kept; first < count; first += width) {
    std::deque<Sequence> sequences;
    std::vector<DecodeSpan> spans;
    for (int window = first; window < std::min(first + width, count); ++window) {
      const std::vector<int32_t> start = opening(model, window);
      Sequence& sequence = sequences.emplace_back(engine.start());
      prefill(engine, sequence, std::span(start).first(start.size() - 1));
      // The model's own distribution, less the far tail that sends a text into nonsense. It goes on past any end.
      spans.push_back({&sequence, {start.back()}, {.temperature = 1, .min_p = 0.005F, .seed = uint64_t{1} + window}});
    }
    for (int step = 0; !spans.empty(); ++step) {
      std::vector<const DecodeSpan*> batch;
      batch.reserve(spans.size());
      for (const DecodeSpan& span : spans) batch.push_back(&span);
      engine.submit_decode(batch);
      for (const DecodeSpan& span : spans) span.sequence->keep(span.tokens);
      for (auto span = spans.begin(); const int32_t token : engine.collect()) span++->tokens = {token};
      std::erase_if(spans, [&](const DecodeSpan& span) { return span.sequence->length() == windows.length; });
      const int64_t done =
          int64_t{first - kept} * windows.length + std::ssize(sequences) * (spans.empty() ? windows.length : step);
      progress("Writing calibration text", done, int64_t{count - kept} * windows.length);
    }
    for (const Sequence& sequence : sequences) std::ranges::copy(sequence.tokens(), std::back_inserter(windows.tokens));
    keep();
  }
}

}  // namespace nibble
