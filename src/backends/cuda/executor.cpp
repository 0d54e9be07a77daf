#include "backends/cuda/executor.h"

#include <algorithm>
#include <array>

#include "backends/cuda/decode/pass.h"
#include "backends/cuda/prompt/pass.h"
#include "core/error.h"

namespace nibble::cuda {
namespace {

template <typename Kind>
const Kind* first_op(const Program& program) {
  const auto found = std::ranges::find_if(program.ops, [](const Op& op) { return std::holds_alternative<Kind>(op); });
  return found == program.ops.end() ? nullptr : &std::get<Kind>(*found);
}

std::optional<Sampler> make_sampler(const Resources& resources, Arena& arena) {
  const auto* sample = first_op<Sample>(resources.program);
  return sample ? std::make_optional<Sampler>(*sample, resources, arena) : std::nullopt;
}

std::vector<DeltaNetView> deltanets_of(const Resources& resources) {
  std::vector<DeltaNetView> views;
  for (const auto& [op, view] : resources.deltanets()) views.push_back(view);
  return views;
}

// A decode step folds the whole chunks before its first row, and a prompt leaves nothing in the journals.
int folded_length(const SequenceState& sequence) {
  return std::max(sequence.prompted, (sequence.length - sequence.pending) / kJournalRows * kJournalRows);
}

// Everything that lives in the arena.
struct Layout {
  Layout(const Program& program, const Limits& limits, const BackendOptions& options, const Card& card, Arena& arena,
         const Progress& progress)
      : resources(program, limits, options, card, arena, progress),
        sampler(make_sampler(resources, arena)),
        workspace(resources, arena),
        prompt(resources, arena),
        prompt_outputs(resources, workspace, sampler, resources.select_op() + 1, program.model_ops(), arena),
        decode(resources, workspace, sampler, 0, program.model_ops(), arena),
        draft(resources, workspace, sampler, program.model_ops(), static_cast<int>(program.ops.size()), arena),
        deltanets(arena.upload(deltanets_of(resources), &MemoryPlan::workspace_bytes)),
        prompt_tokens(arena.take<int32_t>(limits.prompt_rows)),
        pages_per_slot(ceil_div(limits.context, kPageTokens)),
        page_tables(arena.take<int32_t>(int64_t{limits.slots} * pages_per_slot, &MemoryPlan::state_bytes)),
        page_tokens(arena.take<int32_t>(int64_t{limits.pages} * kPageTokens, &MemoryPlan::cache_bytes)),
        sampled_tokens(arena.take<int32_t>(limits.slots, &MemoryPlan::state_bytes)),
        drafted_tokens(arena.take<int32_t>(limits.slots * kMaxBlockSize)) {}

  Resources resources;
  std::optional<Sampler> sampler;
  decode::Workspace workspace;
  PromptPass prompt;
  decode::Pass prompt_outputs;
  decode::Pass decode;
  decode::Pass draft;
  const DeltaNetView* deltanets;
  int32_t* prompt_tokens;
  int pages_per_slot;
  int32_t* page_tables;
  int32_t* page_tokens;
  int32_t* sampled_tokens;
  int32_t* drafted_tokens;
};

// Slots or pages. On the device each is scattered over the operators' arrays; in host memory it is in one piece.
class Items {
 public:
  struct Part {
    void* first;
    int64_t bytes;  // Of one item.
  };

  Items(std::vector<Part> parts, int on_device, int on_host) : parts_(std::move(parts)), on_device_(on_device) {
    for (const Part& part : parts_) item_bytes_ += part.bytes;
    if (on_host > 0) host_.emplace(on_host * item_bytes_);
  }

  void copy(int from, int to, cudaStream_t stream) const {
    int64_t offset = 0;
    for (const Part& part : parts_) {
      const auto address = [&](int item) {
        if (item < on_device_) return static_cast<std::byte*>(part.first) + item * part.bytes;
        return host_.value().get() + (item - on_device_) * item_bytes_ + offset;
      };
      check(cudaMemcpyAsync(address(to), address(from), part.bytes, cudaMemcpyDefault, stream));
      offset += part.bytes;
    }
  }

 private:
  std::vector<Part> parts_;
  int on_device_;
  int64_t item_bytes_ = 0;
  std::optional<PinnedArray<std::byte>> host_;
};

std::vector<Items::Part> slot_parts(const Layout& layout) {
  std::vector<Items::Part> parts = {{layout.sampled_tokens, sizeof(int32_t)}};
  for (const auto& [op, view] : layout.resources.deltanets()) parts.push_back({view.slots, view.slot_floats() * 4});
  for (const auto& [op, view] : layout.resources.shifts()) parts.push_back({view.slots, view.slot_floats() * 4});
  return parts;
}

std::vector<Items::Part> page_parts(const Layout& layout) {
  std::vector<Items::Part> parts = {{layout.page_tokens, kPageTokens * sizeof(int32_t)}};
  for (const auto& [op, view] : layout.resources.attentions()) {
    if (!state_of(layout.resources.program.ops[op])) parts.push_back({view.cache, view.page_bytes()});
  }
  return parts;
}

class CudaExecutor final : public Executor {
 public:
  CudaExecutor(Program program, const Limits& limits, const BackendOptions& options, const Card& card,
               const Progress& progress)
      : program_(std::move(program)),
        limits_(limits),
        arena_(plan_executor(program_, limits, options, card).total_bytes()),
        layout_(program_, limits, options, card, arena_, progress),
        recorder_(options.timed, stream_),
        mailboxes_(int64_t{kMaxInFlight} * mailbox_tokens()),
        masks_(kMaxInFlight * mask_words()),
        likelihoods_(int64_t{kMaxInFlight + 1} * limits.outputs),
        slots_(slot_parts(layout_), limits.slots, limits.host_slots),
        pages_(page_parts(layout_), limits.pages, limits.host_pages),
        known_pages_(int64_t{limits.slots} * layout_.pages_per_slot) {
    if (const auto* embed = first_op<Embed>(program_)) vocabulary_ = embed->table->rows();
    check(cudaDeviceSynchronize());
  }

  void submit(const Batch& batch) override {
    check_batch(batch, limits_);
    check_fits(batch);
    Flight& flight = flights_[submitted_ % kMaxInFlight];
    int32_t* tokens = mailbox(submitted_);
    const BatchView view = publish(batch);
    const Sampler::Mailbox results{tokens + kMaxDecodeRows, likelihoods_of(submitted_).data(),
                                   masks_.get() + submitted_ % kMaxInFlight * mask_words()};
    const decode::Pass::Call call{batch, view, batch.outputs(), tokens, results, stream_, recorder_};
    recorder_.begin(flight.records);
    if (batch.kind == RowKind::kDecode) {
      std::ranges::copy(batch.tokens, tokens);
      (batch.drafts ? layout_.draft : layout_.decode).run(call);
    } else {
      run_prompt(batch, view);
      if (call.rows > 0) layout_.prompt_outputs.run(call);
    }
    recorder_.end();
    flight.outputs = (batch.drafts ? std::holds_alternative<Propose>(program_.ops.back()) : layout_.sampler.has_value())
                         ? call.rows
                         : 0;
    check(cudaEventRecord(flight.done, stream_));
    ++submitted_;
  }

  std::vector<int32_t> collect() override {
    if (collected_ == submitted_) throw InvalidInput("no pass is in flight");
    Flight& flight = flights_[collected_ % kMaxInFlight];
    check(cudaEventSynchronize(flight.done));
    std::swap(records_, flight.records);
    const int32_t* chosen = mailbox(collected_++) + kMaxDecodeRows;
    return {chosen, chosen + flight.outputs};
  }

  std::span<const Likelihoods> likelihoods() const override { return likelihoods_of(collected_ - 1); }
  std::span<const OpRecord> records() const override { return records_; }

  void write(Tensor tensor, std::span<const float> values) override {
    const TensorView& view = layout_.resources.tensor(tensor);
    copy_rows(view.data, view.stride, values.data(), view.cols, view.cols, std::ssize(values) / view.cols);
  }

  void read_into(Tensor tensor, std::span<float> values) override {
    const TensorView& view = layout_.resources.tensor(tensor);
    copy_rows(values.data(), view.cols, view.data, view.stride, view.cols, std::ssize(values) / view.cols);
  }

  TensorView settled_view(Tensor tensor) const {
    check(cudaStreamSynchronize(stream_));
    return layout_.resources.tensor(tensor);
  }

  void copy_slot(int from, int to) override { slots_.copy(from, to, stream_); }
  void copy_page(int from, int to) override { pages_.copy(from, to, stream_); }

 private:
  struct Flight {
    Event done;
    int outputs = 0;
    std::vector<OpRecord> records;
  };

  // Each pass in flight has mapped memory for its decode rows' tokens, and then for those that it samples.
  int mailbox_tokens() const { return kMaxDecodeRows + limits_.outputs; }
  int32_t* mailbox(int64_t pass) const { return mailboxes_.get() + pass % kMaxInFlight * mailbox_tokens(); }
  int64_t mask_words() const { return kMaxDecodeRows * (layout_.sampler ? layout_.sampler->mask_words() : 1); }
  // They stay readable until the next pass is collected.
  std::span<Likelihoods> likelihoods_of(int64_t pass) const {
    return {likelihoods_.get() + pass % (kMaxInFlight + 1) * limits_.outputs, static_cast<size_t>(limits_.outputs)};
  }

  void check_fits(const Batch& batch) const {
    if (submitted_ - collected_ == kMaxInFlight) throw InvalidInput("too many passes are in flight");
    if (batch.spans.size() > kMaxSpans) throw InvalidInput("a batch has more than {} sequences", kMaxSpans);
    for (const int32_t token : batch.tokens) {
      if (vocabulary_ > 0 && (token < kDraftedToken || token >= vocabulary_))
        throw InvalidInput("there is no token {}", token);
    }
  }

  // Brings the device's page tables up to date, which for most steps takes no copy.
  BatchView publish(const Batch& batch) {
    BatchView view{.page_tables = layout_.page_tables,
                   .pages_per_slot = layout_.pages_per_slot,
                   .page_tokens = layout_.page_tokens,
                   .sampled_tokens = layout_.sampled_tokens,
                   .drafted_tokens = layout_.drafted_tokens};
    for (const Span& span : batch.spans) {
      const SequenceState& sequence = *span.sequence;
      view.spans[view.span_count++] = {sequence.slot, sequence.length, folded_length(sequence), view.rows, span.rows};
      view.rows += span.rows;

      const auto end = sequence.pages.begin() + ceil_div(sequence.length + span.rows, kPageTokens);
      const auto [changed, known] =
          std::mismatch(sequence.pages.begin(), end, known_pages_.begin() + sequence.slot * layout_.pages_per_slot);
      if (changed == end) continue;
      std::copy(changed, end, known);
      copy(layout_.page_tables + (known - known_pages_.begin()), &*changed, end - changed);
    }
    return view;
  }

  void run_prompt(const Batch& batch, const BatchView& view) {
    copy(layout_.prompt_tokens, batch.tokens.data(), batch.rows());
    const auto& deltanets = layout_.resources.deltanets();
    if (!deltanets.empty() && std::ranges::any_of(batch.spans, [](const Span& span) {
          return folded_length(*span.sequence) < span.sequence->length;
        })) {
      int most_heads = 0;
      for (const auto& [op, each] : deltanets) most_heads = std::max(most_heads, each.value_heads);
      decode::apply_journals(layout_.deltanets, static_cast<int>(deltanets.size()), most_heads, view, stream_);
    }
    layout_.prompt.run(batch, view, layout_.prompt_tokens, stream_, [&](int op, const Route& route) {
      recorder_.add_enqueued(op, op == layout_.resources.select_op() ? batch.outputs() : batch.rows(), route);
    });
  }

  template <typename T>
  void copy(T* to, const T* from, int64_t count) {
    check(cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyDefault, stream_));
  }
  void copy_rows(float* to, int to_stride, const float* from, int from_stride, int cols, int64_t rows) {
    constexpr size_t kBytes = sizeof(float);
    check(cudaMemcpy2DAsync(to, to_stride * kBytes, from, from_stride * kBytes, cols * kBytes, rows, cudaMemcpyDefault,
                            stream_));
    check(cudaStreamSynchronize(stream_));
  }

  Program program_;
  Limits limits_;
  Stream stream_;
  Arena arena_;
  Layout layout_;
  Recorder recorder_;
  PinnedArray<int32_t> mailboxes_;
  PinnedArray<uint32_t> masks_;
  PinnedArray<Likelihoods> likelihoods_;
  Items slots_;
  Items pages_;
  std::vector<int32_t> known_pages_;  // What the device's page tables hold.
  int64_t vocabulary_ = 0;
  std::array<Flight, kMaxInFlight> flights_;
  int64_t submitted_ = 0;
  int64_t collected_ = 0;
  std::vector<OpRecord> records_;
};

}  // namespace

MemoryPlan plan_executor(const Program& program, const Limits& limits, const BackendOptions& options,
                         const Card& card) {
  Arena arena;
  const Layout layout(program, limits, options, card, arena, {});
  return arena.plan();
}

std::unique_ptr<Executor> make_executor(const Program& program, const Limits& limits, const BackendOptions& options,
                                        const Card& card, const Progress& progress) {
  return std::make_unique<CudaExecutor>(program, limits, options, card, progress);
}

TensorView settled_view(Executor& executor, Tensor tensor) {
  return dynamic_cast<CudaExecutor&>(executor).settled_view(tensor);
}

}  // namespace nibble::cuda
