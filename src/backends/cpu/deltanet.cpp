#include <algorithm>
#include <cmath>

#include "backends/cpu/operators.h"
#include "backends/host/convolution.h"
#include "core/faults.h"

namespace nibble::cpu {
namespace {

using host::ConvolutionInputs;

constexpr int kLineFloats = host::kCacheLineBytes / sizeof(float);

// A slot holds each value head's state and journal, and then the convolution's ring.
struct Layout : ScratchLayout {
  Layout(const DeltaNet& op, const Context& context)
      : channels(ConvolutionInputs::channels(op)),
        ring_rows(ConvolutionInputs::ring_rows(context.limits)),
        state_floats(int64_t{op.key_size} * round_up(op.value_size, kStripCols)),
        head_floats(round_up(state_floats + context.limits.verify_rows * update_floats(op.key_size, op.value_size),
                             kLineFloats)),
        row_floats(round_up(channels + Recurrence::kGates * op.value_heads, kLineFloats)),
        rows(add<float>(host::max_rows(context.limits) * row_floats)),
        trial(add<float>(int64_t{op.key_size} * kStripCols, context.threads)) {}

  int channels;
  int ring_rows;
  int64_t state_floats;
  int64_t head_floats;
  int64_t row_floats;
  Part<float> rows;  // For each row: q, k and v as the recurrence takes them, then each value head's gates.
  Part<float> trial;
};

// The norm that divides by sqrt(Σx² + 1e-6) and multiplies by `gain`.
Norm unit_norm(int size, double gain) {
  return {std::vector(size, static_cast<float>(gain / std::sqrt(size))), static_cast<float>(1e-6 / size)};
}

class DeltaNetKernel {
 public:
  DeltaNetKernel(const DeltaNet& op, const Context& context)
      : op_(op),
        context_(context),
        layout_(op, context),
        query_norm_(unit_norm(op.key_size, 1 / std::sqrt(op.key_size))),
        key_norm_(unit_norm(op.key_size, 1)) {
    for (int channel = 0; channel < layout_.channels; ++channel) {
      for (int tap = 0; tap < DeltaNet::kTaps; ++tap) {
        op_.convolution[tap * layout_.channels + channel] = op.convolution[channel * DeltaNet::kTaps + tap];
      }
    }
  }

  const Route& operator()(const host::Pass& pass) const {
    context_.team->share(pass.width() * op_.key_heads, [&](int begin, int end, int /*thread*/) {
      for (int row = begin / op_.key_heads; row * op_.key_heads < end; ++row) {
        const int first = row * op_.key_heads;
        prepare(pass, row, std::max(begin - first, 0), std::min(end - first, op_.key_heads));
      }
    });
    const int tasks_per_span = op_.value_heads + 1;
    context_.team->run(static_cast<int>(pass.spans.size()) * tasks_per_span, [&](int task, int thread) {
      int first_row = 0;
      for (const Span& span : pass.spans.first(task / tasks_per_span)) first_row += span.rows;
      const int head = task % tasks_per_span;
      head < op_.value_heads ? recur(pass, first_row, head, thread) : inputs(pass, first_row).remember();
    });
    return kDeltaNetRoute;
  }

 private:
  float* head_memory(const host::Pass& pass, const Span& span, int head) const {
    return pass.slots.at<float>(span.sequence->slot) + head * layout_.head_floats;
  }

  ConvolutionInputs inputs(const host::Pass& pass, int first_row) const {
    const Span& span = *pass.rows[first_row].span;
    return {op_, span, pass.at(op_.in, first_row), head_memory(pass, span, op_.value_heads), layout_.ring_rows};
  }

  float* prepared(const host::Pass& pass, int row) const { return layout_.rows.in(pass) + row * layout_.row_floats; }

  // Prepares one row for the key heads from `begin` to `end`, and for the value heads that read them.
  void prepare(const host::Pass& pass, int index, int begin, int end) const {
    const host::Row& row = pass.rows[index];
    const ConvolutionInputs history = inputs(pass, index - (row.position - row.sequence().length));
    const float* taps[DeltaNet::kTaps];
    for (int tap = 0; tap < DeltaNet::kTaps; ++tap) taps[tap] = history.at(row.position - (DeltaNet::kTaps - 1) + tap);
    float* out = prepared(pass, index);
    const auto convolve = [&](int first, int size) {
      context_.kernels.convolve(taps, op_.convolution.data(), layout_.channels, first + begin * size,
                                first + end * size, out);
    };
    const int keys = op_.key_heads * op_.key_size;
    convolve(0, op_.key_size);
    convolve(keys, op_.key_size);
    for (int head = 0; head < op_.value_heads; head += op_.key_heads) {
      convolve(2 * keys + head * op_.value_size, op_.value_size);
    }

    const float* a = pass.at(op_.in, index) + layout_.channels + op_.out.cols;
    const float* b = a + op_.value_heads;
    for (int key_head = begin; key_head < end; ++key_head) {
      float* q = out + key_head * op_.key_size;
      float* k = q + keys;
      context_.kernels.normalise(q, query_norm_, q);
      context_.kernels.normalise(k, key_norm_, k);
      const float overlap = context_.kernels.dot(k, q, op_.key_size);
      for (int head = key_head; head < op_.value_heads; head += op_.key_heads) {
        const float step = a[head] + op_.step_bias[head];
        const float softplus = std::max(step, 0.0F) + std::log1p(std::exp(-std::abs(step)));
        float* gates = out + layout_.channels + head * Recurrence::kGates;
        gates[Recurrence::kDecay] = std::exp(op_.decay[head] * softplus);
        gates[Recurrence::kBeta] = 1 / (1 + std::exp(-b[head]));
        gates[Recurrence::kOverlap] = overlap;
      }
    }
  }

  void recur(const host::Pass& pass, int first_row, int head, int thread) const {
    const Span& span = *pass.rows[first_row].span;
    const int key_head =
        injected("value_head_mapping") ? head / (op_.value_heads / op_.key_heads) : head % op_.key_heads;
    const int keys = op_.key_heads * op_.key_size;
    const int first_value = head * op_.value_size;
    const float* in = prepared(pass, first_row);
    float* state = head_memory(pass, span, head);
    if (span.sequence->length == 0) std::fill_n(state, layout_.state_floats, 0);

    context_.kernels.recur({.key_size = op_.key_size,
                            .value_size = op_.value_size,
                            .rows = span.rows,
                            .stride = layout_.row_floats,
                            .q = in + key_head * op_.key_size,
                            .k = in + keys + key_head * op_.key_size,
                            .v = in + 2 * keys + first_value,
                            .gates = in + layout_.channels + head * Recurrence::kGates,
                            .state = state,
                            .journal = state + layout_.state_floats,
                            .pending = span.sequence->pending,
                            .trial = pass.kind == RowKind::kDecode ? layout_.trial.in(pass, thread) : nullptr,
                            .out = pass.at(op_.out, first_row) + first_value,
                            .out_stride = op_.out.cols});
    for (int row = first_row; row < first_row + span.rows; ++row) {
      float* out = pass.at(op_.out, row) + first_value;
      const float* z = pass.at(op_.in, row) + layout_.channels + first_value;
      context_.kernels.normalise(out, op_.norm, out);
      context_.kernels.gate(out, z, op_.value_size, /*silu=*/true, out);
    }
  }

  DeltaNet op_;  // Its convolution is [tap][channel].
  Context context_;
  Layout layout_;
  Norm query_norm_;
  Norm key_norm_;
};

}  // namespace

host::Footprint footprint(const DeltaNet& op, const Context& context) {
  const Layout layout(op, context);
  const int64_t floats = op.value_heads * layout.head_floats + int64_t{layout.ring_rows} * layout.channels;
  return {.slot_bytes = floats * int64_t{sizeof(float)}, .scratch_bytes = layout.bytes()};
}

host::Kernel compile(const DeltaNet& op, const Context& context) { return DeltaNetKernel(op, context); }

}  // namespace nibble::cpu
