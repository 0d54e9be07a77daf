#include "backends/host/executor.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <limits>

#include "backends/host/drafting.h"
#include "backends/host/memory.h"
#include "backends/host/sampler.h"
#include "core/error.h"

namespace nibble::host {
namespace {

constexpr int64_t kTokenPageBytes = kPageTokens * sizeof(int32_t);

class HostExecutor final : public Executor {
 public:
  HostExecutor(const HostBackend& backend, const Program& program, const Limits& limits, bool timed,
               const Progress& progress)
      : limits_(limits),
        timed_(timed),
        model_ops_(program.model_ops()),
        layout_(lay_out(backend, program, limits)),
        pages_(layout_.page_bytes * all_pages(limits)),
        slots_(layout_.slot_bytes * all_slots(limits)),
        scratch_(layout_.scratch_bytes, Buffer::Pages::kHuge),
        tokens_{pages_.data(), kTokenPageBytes},
        sampled_(all_slots(limits)),
        drafted_(limits.slots) {
    for (size_t id = 0; id < program.tensors.size(); ++id) {
      tensor_memory_.emplace_back(int64_t{layout_.tensor_rows[id]} * program.tensors[id].cols * sizeof(float));
      tensors_.push_back(tensor_memory_.back().data<float>());
    }
    rows_.reserve(max_rows(limits));
    history_.reserve(limits.context);
    for (Result& result : results_) {
      result.tokens.reserve(limits.outputs);
      result.likelihoods.resize(limits.outputs);
      result.records.reserve(program.ops.size());
    }

    const std::unique_ptr<Compiler> compiler = backend.compiler(limits);
    std::byte* pages = pages_.data() + kTokenPageBytes * all_pages(limits);
    std::byte* slots = slots_.data();
    for (const Op& op : program.ops) {
      const Footprint& footprint = layout_.footprints[steps_.size()];
      const Route& route = backend.first_route(op);
      const std::optional<int> owner = state_of(op);
      steps_.push_back({std::visit([&](const auto& known) { return compile(known, *compiler, route); }, op),
                        owner ? steps_[*owner].pages : Pieces{pages, footprint.page_bytes},
                        owner ? steps_[*owner].slots : Pieces{slots, footprint.slot_bytes},
                        std::holds_alternative<Select>(op), owner.has_value()});
      pages += footprint.page_bytes * all_pages(limits);
      slots += footprint.slot_bytes * all_slots(limits);
      if (progress) progress("loading", std::ssize(steps_), std::ssize(program.ops));
    }
  }

  void submit(const Batch& batch) override {
    check_batch(batch, limits_);
    if (submitted_ - collected_ == kMaxInFlight) throw InvalidInput("too many passes in flight; collect one first");
    list_rows(batch);
    Result& result = running();
    result.tokens.clear();
    result.records.clear();

    Pass pass = {.kind = batch.kind, .spans = batch.spans, .rows = rows_, .tensors = tensors_};
    pass.scratch = scratch_.data();
    const int end = batch.drafts ? static_cast<int>(steps_.size()) : model_ops_;
    for (int index = batch.drafts ? model_ops_ : 0; index < end && !pass.rows.empty(); ++index) {
      const Step& step = steps_[index];
      pass.pages = step.pages;
      pass.slots = step.slots;
      const double start_ms = now_ms();
      const Route& route = step.kernel(pass);
      result.records.push_back({index, pass.width(), &route, now_ms() - start_ms});
      if (step.selects) {
        std::erase_if(rows_, [](const Row& row) { return !row.output; });
        pass.rows = rows_;
        pass.kind = RowKind::kDecode;
      }
    }
    ++submitted_;
  }

  std::vector<int32_t> collect() override {
    if (collected_ == submitted_) throw InvalidInput("no pass is in flight; submit one first");
    return results_[collected_++ % results_.size()].tokens;
  }

  std::span<const Likelihoods> likelihoods() const override { return last_collected().likelihoods; }
  std::span<const OpRecord> records() const override { return last_collected().records; }

  void write(Tensor tensor, std::span<const float> values) override {
    std::ranges::copy(values, leading(tensor, std::ssize(values)).begin());
  }

  void read_into(Tensor tensor, std::span<float> values) override {
    std::ranges::copy(leading(tensor, std::ssize(values)), values.begin());
  }

  void copy_slot(int from, int to) override {
    check_copy("slot", from, to, all_slots(limits_));
    sampled_[to] = sampled_[from];
    for (const Step& step : steps_) {
      if (!step.borrows) copy(step.slots, from, to);
    }
  }

  void copy_page(int from, int to) override {
    check_copy("page", from, to, all_pages(limits_));
    copy(tokens_, from, to);
    for (const Step& step : steps_) {
      if (!step.borrows) copy(step.pages, from, to);
    }
  }

 private:
  struct Step {
    Kernel kernel;
    Pieces pages;
    Pieces slots;
    bool selects;
    bool borrows;  // Its pages and slots are another step's.
  };

  struct Result {
    std::vector<int32_t> tokens;
    std::vector<Likelihoods> likelihoods;
    std::vector<OpRecord> records;
  };

  static Kernel compile(const auto& op, Compiler& compiler, const Route& /*route*/) { return compiler.compile(op); }

  Kernel compile(const Embed& op, Compiler& compiler, const Route& /*route*/) {
    vocabulary_ = std::min(vocabulary_, op.table->rows());
    return [this, kernel = compiler.compile(op)](const Pass& pass) -> const Route& {
      for (const Row& row : pass.rows) token_at(row.sequence(), row.position) = row.token;
      return kernel(pass);
    };
  }

  static Kernel compile(const Tap& op, Compiler& /*compiler*/, const Route& route) {
    return [op, &route](const Pass& pass) -> const Route& {
      for (int row = 0; row < pass.width(); ++row) {
        std::copy_n(pass.at(op.in, row), op.in.cols, pass.at(op.out, row) + op.first_col);
      }
      return route;
    };
  }

  static Kernel compile(const Select& op, Compiler& /*compiler*/, const Route& route) {
    return [op, &route](const Pass& pass) -> const Route& {
      for (int row = 0, output = 0; row < pass.width(); ++row) {
        if (pass.rows[row].output) std::copy_n(pass.at(op.in, row), op.in.cols, pass.at(op.out, output++));
      }
      return route;
    };
  }

  Kernel compile(const Sample& op, Compiler& /*compiler*/, const Route& route) {
    mask_.resize(ceil_div(op.logits.cols, 32));
    return [this, op, &route, sampler = Sampler(op.tokens)](const Pass& pass) mutable -> const Route& {
      for (int index = 0; index < pass.width(); ++index) {
        const Row& row = pass.rows[index];
        if (!row.output) continue;
        const Span& span = *row.span;
        const Sampling& sampling = span.sampling;
        history_.clear();
        for (int position = 0; sampling.penalises() && position <= row.position; ++position) {
          history_.push_back(token_at(row.sequence(), position));
        }
        const int output = row.position - (row.sequence().length + span.rows - span.outputs);
        const auto mask = span.masks && span.masks->fill(output, mask_) ? std::span(mask_) : std::span<uint32_t>();
        const float* logits = pass.at(op.logits, index);
        const int32_t token = sampler.choose(logits, sampling, row.position, history_, mask);
        if (span.likeliest)
          running().likelihoods[running().tokens.size()] = sampler.score(logits, token, *span.likeliest);
        running().tokens.push_back(token);
        sampled_[row.sequence().slot] = token;
      }
      return route;
    };
  }

  static Kernel simple(const Route& route, auto run) {
    return [&route, run](const Pass& pass) mutable -> const Route& {
      run(pass);
      return route;
    };
  }
  static Kernel compile(const Normalize& op, Compiler& /*compiler*/, const Route& route) {
    return simple(route, std::bind_front(normalize, op));
  }
  static Kernel compile(const Convolve& op, Compiler& /*compiler*/, const Route& route) {
    return simple(route, std::bind_front(convolve, op));
  }
  Kernel compile(const Shift& op, Compiler& /*compiler*/, const Route& route) {
    return simple(route, std::bind_front(shift, op, limits_));
  }

  Kernel compile(const Propose& op, Compiler& compiler, const Route& route) {
    return simple(route, [this, ahead = op.ahead, proposer = Proposer(op, compiler)](const Pass& pass) mutable {
      int32_t token = 0;
      for (int index = 0; index < pass.width(); ++index) {
        const Row& row = pass.rows[index];
        running().tokens.push_back(token = proposer.choose(pass, index, token));
        drafted_at(row.sequence(), ahead ? row.position + 1 : row.position) = token;
      }
    });
  }

  int32_t& drafted_at(const SequenceState& sequence, int position) {
    return drafted_[sequence.slot][position % kMaxBlockSize];
  }

  void list_rows(const Batch& batch) {
    rows_.clear();
    for (const Span& span : batch.spans) {
      for (int row = 0; row < span.rows; ++row) {
        int32_t token = batch.tokens[rows_.size()];
        if (row == 0 && token == kSampledToken) token = sampled_[span.sequence->slot];
        if (token == kDraftedToken) token = drafted_at(*span.sequence, span.sequence->length + row);
        if (token < 0 || token >= vocabulary_) {
          throw InvalidInput("token {} is outside the model's vocabulary of {}", token, vocabulary_);
        }
        rows_.push_back({&span, span.sequence->length + row, token, row >= span.rows - span.outputs});
      }
    }
  }

  int32_t& token_at(const SequenceState& sequence, int position) const {
    return tokens_.at<int32_t>(sequence.pages[position / kPageTokens])[position % kPageTokens];
  }

  std::span<float> leading(Tensor tensor, int64_t count) const {
    const int rows = layout_.tensor_rows.at(tensor.id);
    if (count < 0 || count > int64_t{rows} * tensor.cols) {
      throw InvalidInput("{} values do not fit a tensor of {} rows of {}", count, rows, tensor.cols);
    }
    return {tensors_[tensor.id], static_cast<size_t>(count)};
  }

  static void check_copy(std::string_view what, int from, int to, int count) {
    if (std::min(from, to) < 0 || std::max(from, to) >= count) {
      throw InvalidInput("cannot copy {} {} to {}: there are {}", what, from, to, count);
    }
  }

  static void copy(const Pieces& pieces, int from, int to) {
    if (pieces.bytes > 0) std::memmove(pieces.at(to), pieces.at(from), pieces.bytes);
  }

  double now_ms() const {
    if (!timed_) return 0;
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  Result& running() { return results_[submitted_ % results_.size()]; }
  const Result& last_collected() const { return results_[(collected_ + results_.size() - 1) % results_.size()]; }

  Limits limits_;
  bool timed_;
  int model_ops_;
  Layout layout_;
  Buffer pages_;  // The tokens of all pages, then each operator's share of all pages.
  Buffer slots_;
  Buffer scratch_;
  std::vector<Buffer> tensor_memory_;
  std::vector<float*> tensors_;
  Pieces tokens_;
  std::vector<int32_t> sampled_;  // The latest of each slot.
  std::vector<std::array<int32_t, kMaxBlockSize>> drafted_;
  int64_t vocabulary_ = std::numeric_limits<int32_t>::max();
  std::vector<Step> steps_;

  std::vector<Row> rows_;
  std::vector<int32_t> history_;
  std::vector<uint32_t> mask_;
  std::array<Result, kMaxInFlight + 1> results_;  // Those in flight, and the one last collected.
  size_t submitted_ = 0;
  size_t collected_ = 0;
};

}  // namespace

Layout lay_out(const HostBackend& backend, const Program& program, const Limits& limits) {
  Layout layout = {.tensor_rows = std::vector<int>(program.tensors.size()), .page_bytes = kTokenPageBytes};
  bool selected = false;
  for (const Op& op : program.ops) {
    selected |= std::holds_alternative<Select>(op) || std::ssize(layout.footprints) == program.model_ops();
    if (const std::optional<Tensor> out = output_of(op)) {
      int& rows = layout.tensor_rows[out->id];
      rows = std::max(rows, selected ? limits.outputs : max_rows(limits));
    }

    const auto* shift = std::get_if<Shift>(&op);
    Footprint footprint = shift ? host::footprint(*shift, limits) : backend.footprint(op, limits);
    if (state_of(op)) footprint = {.scratch_bytes = footprint.scratch_bytes};
    footprint.page_bytes = round_up(footprint.page_bytes, kCacheLineBytes);
    footprint.slot_bytes = round_up(footprint.slot_bytes, kCacheLineBytes);
    if (const auto* sample = std::get_if<Sample>(&op)) layout.tensor_bytes += Sampler::bytes(sample->tokens);
    layout.page_bytes += footprint.page_bytes;
    layout.slot_bytes += footprint.slot_bytes;
    layout.scratch_bytes = std::max(layout.scratch_bytes, footprint.scratch_bytes);
    layout.footprints.push_back(footprint);
  }
  for (size_t id = 0; id < program.tensors.size(); ++id) {
    int& rows = layout.tensor_rows[id];
    if (rows == 0) rows = max_rows(limits);  // Only the host writes it.
    layout.tensor_bytes += int64_t{rows} * program.tensors[id].cols * sizeof(float);
  }
  return layout;
}

std::unique_ptr<Executor> make_executor(const HostBackend& backend, const Program& program, const Limits& limits,
                                        bool timed, const Progress& progress) {
  return std::make_unique<HostExecutor>(backend, program, limits, timed, progress);
}

}  // namespace nibble::host
