// The Python module, in terms of nibble.hpp. Whatever takes time runs without the interpreter's lock, and looks for
// Ctrl-C as it goes.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "lock.h"
#include "stream.h"

namespace nibble::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

using Path = std::filesystem::path;
using Tokens = std::vector<int32_t>;
using Conversation = std::variant<std::string, std::vector<std::map<std::string, std::string>>>;
using Unlocked = nb::call_guard<WithoutLock>;

constexpr std::chrono::milliseconds kSignalInterval(50);

struct ModelHandle {
  std::shared_ptr<const Model> model;
};

struct SessionHandle {
  std::shared_ptr<Session> session;

  const Model& model() const { return *session->model(); }
  ~SessionHandle() {
    const WithoutLock unlocked;
    session.reset();
  }
};

struct StreamHandle : Stream {
  using Stream::Stream;
  ~StreamHandle() {
    const WithoutLock unlocked;
    finish();
  }
};

void raise_in_python(const char* kind, const char* message) {
  PyErr_Format(nb::module_::import_("nibble").attr(kind).ptr(), "%s", message);
}

void translate(const std::exception_ptr& failure, void* /*payload*/) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    switch (status_of(error)) {
      case NIBBLE_INVALID_INPUT: return raise_in_python("InvalidInput", error.what());
      case NIBBLE_OUT_OF_MEMORY: return raise_in_python("OutOfMemory", error.what());
      case NIBBLE_DEVICE_ERROR: return raise_in_python("DeviceError", error.what());
      default: return raise_in_python("Error", error.what());
    }
  }
}

void check_signals() {
  if (released_state == nullptr) return;  // A worker thread of the library's, which gets no signals.
  const WithLock lock;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

Progress interruptible(const std::optional<Progress>& progress) {
  return [progress](std::string_view task, int64_t done, int64_t total) {
    check_signals();
    if (progress) (*progress)(task, done, total);
  };
}

// Without the lock. Ctrl-C cancels the answer.
void await(Stream& stream, bool or_text) {
  try {
    do {
      check_signals();  // Even if text is always ready: list(stream) runs no Python code that would.
    } while (!stream.wait(kSignalInterval, or_text));
  } catch (...) {
    stream.cancel();
    throw;
  }
}

Tokens prompt_for(const Model& model, const Conversation& conversation, std::optional<bool> thinking) {
  if (const auto* question = std::get_if<std::string>(&conversation))
    return chat_prompt(model, {{"user", *question}}, thinking);
  std::vector<Message> messages;
  for (const auto& fields : std::get<1>(conversation)) {
    if (fields.size() != 2 || !fields.contains("role") || !fields.contains("content")) {
      const WithLock lock;
      raise_in_python("InvalidInput", "a message must have a role and a content, and no other key");
      throw nb::python_error();
    }
    messages.push_back({fields.at("role"), fields.at("content")});
  }
  return chat_prompt(model, messages, thinking);
}

void bind_model(nb::module_& module) {
  nb::class_<ModelHandle>(module, "Model", "A model's description and tokenizer, without its weights.")
      .def(
          "__init__",
          [](ModelHandle* self, const Path& source, const std::optional<Progress>& progress) {
            new (self) ModelHandle{open_model(source, interruptible(progress))};
          },
          "source"_a, nb::kw_only(), "progress"_a = nb::none(), Unlocked(),
          "Opens a GGUF file, a Hugging Face folder, or OWNER/REPO[:QUANT] on the hub.")
      .def_prop_ro("vocabulary_size", [](const ModelHandle& self) { return vocabulary_size(*self.model); })
      .def(
          "tokenize", [](const ModelHandle& self, std::string_view text) { return tokenize(*self.model, text); },
          "text"_a, Unlocked(),
          "After the BOS token if the model wants one. Control tokens' spellings become their ids.")
      .def(
          "detokenize", [](const ModelHandle& self, const Tokens& tokens) { return detokenize(*self.model, tokens); },
          "tokens"_a, Unlocked())
      .def(
          "chat_prompt",
          [](const ModelHandle& self, const Conversation& messages, std::optional<bool> thinking) {
            return prompt_for(*self.model, messages, thinking);
          },
          "messages"_a, nb::kw_only(), "thinking"_a = nb::none(), Unlocked(),
          "The tokens that `Session.chat` would continue.");
}

void bind_answers(nb::module_& module) {
  nb::class_<Answer>(module, "Answer")
      .def_ro("text", &Answer::text, "Reasoning included.")
      .def_ro("tokens", &Answer::tokens, "With the stop token, if one came.")
      .def_prop_ro(
          "stop", [](const Answer& self) { return stop_name(self.stop); },
          "stop_token, max_tokens, context_full or cancelled.")
      .def_ro("seed", &Answer::seed, "Pass it as `seed` to repeat the answer.")
      .def_ro("reused_tokens", &Answer::reused_tokens, "Of the prompt; the session held them already.")
      .def_ro("prompt_ms", &Answer::prompt_ms, "Until the first token.")
      .def_ro("decode_ms", &Answer::decode_ms, "From the first token to the last.")
      .def_ro("drafted", &Answer::drafted, "Tokens, by their position in a round's block.")
      .def_ro("accepted", &Answer::accepted, "Next to none means that the drafter is not this model's.")
      .def("__str__", [](const Answer& self) { return self.text; });

  const auto itself = [](StreamHandle& self) -> StreamHandle& { return self; };
  nb::class_<StreamHandle>(module, "Stream", "An answer in the making, which yields its text. Dropping it cancels it.")
      .def("__iter__", itself, nb::rv_policy::reference)
      .def(
          "__next__",
          [](StreamHandle& self) {
            for (bool ended = false; !ended;) {
              await(self, true);
              ended = self.wait({}, false);
              if (auto text = self.take_text()) return *text;
            }
            self.answer();
            throw nb::stop_iteration();
          },
          Unlocked())
      .def(
          "result",
          [](StreamHandle& self) {
            await(self, false);
            return self.answer();
          },
          Unlocked(), "Waits for the end, and returns the whole answer.")
      .def(
          "cancel", [](StreamHandle& self) { self.cancel(); },
          "Ends the answer at the next token. What came before stays.")
      .def("__enter__", itself, nb::rv_policy::reference)
      .def("__exit__", [](StreamHandle& self, const nb::args& /*failure*/) { self.cancel(); });
}

// A method that streams the continuation of `make_prompt(model, inputs...)`, with the keywords of an answer.
template <typename... Inputs, typename MakePrompt, typename... Extras>
void bind_generator(nb::class_<SessionHandle>& type, const char* name, MakePrompt make_prompt,
                    const Extras&... extras) {
  using Real = std::optional<float>;
  const auto start = [make_prompt](const SessionHandle& self, const Inputs&... inputs, std::optional<int> max_tokens,
                                   Real temperature, std::optional<int> top_k, Real top_p, Real min_p, Real repetition,
                                   Real presence, Real frequency, std::optional<uint64_t> seed, bool ignore_eos) {
    AnswerOptions options{.sampling = {temperature, top_k, top_p, min_p, repetition, presence, frequency, seed},
                          .ignore_eos = ignore_eos};
    if (max_tokens) options.max_tokens = *max_tokens;
    return std::make_unique<StreamHandle>(self.session, make_prompt(self.model(), inputs...), options);
  };
  const auto none = nb::none();
  type.def(name, start, extras..., "max_tokens"_a = none, "temperature"_a = none, "top_k"_a = none, "top_p"_a = none,
           "min_p"_a = none, "repetition_penalty"_a = none, "presence_penalty"_a = none, "frequency_penalty"_a = none,
           "seed"_a = none, "ignore_eos"_a = false, Unlocked());
}

nb::ndarray<nb::numpy, float, nb::ndim<2>> logits(const SessionHandle& self, const Tokens& tokens, int64_t rows) {
  auto values = std::make_unique<std::vector<float>>();
  {
    const WithoutLock unlocked;
    *values = self.session->logits(tokens, rows, interruptible({}));
  }
  const nb::capsule owner(values.get(), [](void* held) noexcept { delete static_cast<std::vector<float>*>(held); });
  const auto count = static_cast<size_t>(rows);
  const size_t columns = values->size() / count;
  return {values.release()->data(), {count, columns}, owner};
}

void bind_session(nb::module_& module) {
  nb::class_<SessionHandle> type(module, "Session",
                                 "A model on a device, with the state of one text. Its calls take turns.");
  type.def(
          "__init__",
          [](SessionHandle* self, const std::variant<ModelHandle, Path>& model, const std::string& device, int threads,
             int context, int chunk_size, int activation_bits, int kv_bits, const Path& draft, int draft_block_size,
             bool all_logits, const std::optional<Progress>& progress) {
            const Progress report = interruptible(progress);
            const auto* open = std::get_if<ModelHandle>(&model);
            const SessionOptions options{device,  threads, context,          chunk_size, activation_bits,
                                         kv_bits, draft,   draft_block_size, all_logits};
            new (self) SessionHandle{std::make_shared<Session>(
                open ? open->model : open_model(std::get<Path>(model), report), options, report)};
          },
          "model"_a, nb::kw_only(), "device"_a = "auto", "threads"_a = 0, "context"_a = 0, "chunk_size"_a = 0,
          "activation_bits"_a = 0, "kv_bits"_a = 0, "draft"_a = "auto", "draft_block_size"_a = 0,
          "all_logits"_a = false, "progress"_a = nb::none(), Unlocked(), "Loads the weights. A zero takes the default.")
      .def_prop_ro("model", [](const SessionHandle& self) { return ModelHandle{self.session->model()}; })
      .def_prop_ro("device", [](const SessionHandle& self) { return self.session->device(); })
      .def_prop_ro("context", [](const SessionHandle& self) { return self.session->context(); })
      .def("logits", logits, "tokens"_a, "rows"_a = 1,
           "Those after each of the last `rows` tokens. More than one row needs `all_logits`.");

  bind_generator<Conversation, std::optional<bool>>(
      type, "chat", prompt_for, "Answers a question, or a list of messages that each have a role and a content.",
      "messages"_a, nb::kw_only(), "thinking"_a = nb::none());
  using Prompt = std::variant<std::string, Tokens>;
  const auto as_tokens = [](const Model& model, const Prompt& prompt) {
    const auto* text = std::get_if<std::string>(&prompt);
    return text ? tokenize(model, *text) : std::get<Tokens>(prompt);
  };
  bind_generator<Prompt>(type, "generate", as_tokens, "Continues a text or its tokens, without the chat template.",
                         "prompt"_a, nb::kw_only());
}

void bind_quantize(nb::module_& module) {
  using Text = std::optional<std::string>;
  module.def(
      "quantize",
      [](const Path& source, const Path& output, const Text& type, std::optional<double> bits, const Text& text,
         bool calibrate, std::optional<int> tokens, const std::string& device, const std::optional<Path>& work_folder,
         int64_t split_bytes, const std::optional<Progress>& progress) {
        return quantize({source, output, type, bits, text, calibrate, tokens, device, work_folder, split_bytes},
                        interruptible(progress));
      },
      "source"_a, "output"_a, nb::kw_only(), "type"_a = nb::none(), "bits"_a = nb::none(),
      "calibration_text"_a = nb::none(), "calibrate"_a = false, "calibration_tokens"_a = nb::none(),
      "device"_a = "auto", "work_folder"_a = nb::none(), "split_bytes"_a = 0, "progress"_a = nb::none(), Unlocked(),
      "Writes a model as a GGUF file of a `type` or of so many `bits` a weight, and returns a report of its sizes.");
}

}  // namespace
}  // namespace nibble::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace nibble::python;
  nb::set_leak_warnings(false);  // What a daemon thread holds at exit is no leak.
  Py_AtExit(Stream::end_all);
  nb::register_exception_translator(translate);
  module.attr("__version__") = nibble_version();
  bind_model(module);
  bind_answers(module);
  bind_session(module);
  bind_quantize(module);
}
