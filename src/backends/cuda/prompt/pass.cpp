#include "backends/cuda/prompt/pass.h"

#include <algorithm>

#include "backends/cuda/drafting.h"
#include "backends/cuda/embed.h"
#include "backends/cuda/kernel_sets.h"
#include "backends/cuda/prompt/mixers.h"

namespace nibble::cuda {
namespace {

// Sums and embeddings, which is to say the residual stream, stay in float32.
bool needs_float32(const Op& op) { return keeps_output(op) || std::holds_alternative<Embed>(op); }

bool only_takes_float32(const Op& op, Tensor tensor) {
  return (std::holds_alternative<Normalize>(op) || std::holds_alternative<Shift>(op)) &&
         (input_of(op) == tensor || output_of(op) == tensor);
}

Rows take_rows(Arena& arena, int rows, int cols, bool narrow) {
  Rows result{nullptr, round_up(cols, kTileCols), cols, narrow};
  result.data = arena.take<uint8_t>(int64_t{rows} * result.stride * result.element_bytes());
  return result;
}

}  // namespace

struct PromptPass::Call {
  int op;
  const Batch& batch;
  const BatchView& view;
  const int32_t* tokens;
  cudaStream_t stream;
};

PromptPass::PromptPass(const Resources& resources, Arena& arena) : resources_(resources) {
  const Program& program = resources.program;
  const int rows = resources.limits.prompt_rows;
  if (rows == 0) return;

  const int op_count = std::min(resources.select_op() + 1, program.model_ops());
  for (const Op& op : std::span(program.ops).first(op_count))
    routes_.push_back(&prompt_route(op, 1, resources.options, resources.card));

  const auto ops = std::span(program.ops).first(resources.select_op());
  for (int id = 0; id < std::ssize(program.tensors); ++id) {
    const Tensor tensor{id, program.tensors[id].cols};
    const auto writes = [&](const Op& op) { return output_of(op) == tensor; };
    if (program.tensors[id].visible || std::ranges::none_of(ops, writes)) {
      const TensorView& view = resources.tensor(tensor);
      tensors_.push_back({view.data, view.stride, view.cols, false});
    } else {
      const bool wide = std::ranges::any_of(
          ops, [&](const Op& op) { return (writes(op) && needs_float32(op)) || only_takes_float32(op, tensor); });
      tensors_.push_back(take_rows(arena, rows, tensor.cols, !wide));
    }
  }

  int64_t scratch_bytes = 0;
  const auto add_mixer = [&]<typename View>(const View& mixer, const auto& op) {
    const auto need =
        visit_kernels(resources.card, []<KernelSet kSet>() { return PromptMixer<kSet, View>::scratch_bytes; });
    scratch_bytes = std::max(scratch_bytes, need(mixer, resources.limits));
    for (const Tensor tensor : {op.in, op.out}) {
      if (!tensor || tensors_[tensor.id].narrow || narrowed_.contains(tensor.id)) continue;
      narrowed_[tensor.id] = take_rows(arena, rows, tensor.cols, true);
    }
  };
  for (int index = 0; index < std::ssize(ops); ++index) {
    if (std::holds_alternative<Linear>(ops[index])) {
      const PromptLinear& linear = linears_.try_emplace(index, resources, index, arena).first->second;
      scratch_bytes = std::max(scratch_bytes, linear.scratch_bytes(1, rows));
    } else if (const auto* attention = std::get_if<Attention>(&ops[index])) {
      add_mixer(resources.attention(index), *attention);
    } else if (const auto* deltanet = std::get_if<DeltaNet>(&ops[index])) {
      add_mixer(resources.deltanet(index), *deltanet);
    }
  }
  scratch_ = arena.take<uint8_t>(scratch_bytes);
}

void PromptPass::run(const Batch& batch, const BatchView& view, const int32_t* tokens, cudaStream_t stream,
                     const std::function<void(int op, const Route& route)>& finished) const {
  for (int index = 0; index < std::ssize(routes_); ++index) {
    const Op& op = resources_.program.ops[index];
    std::visit(
        [&]<typename Kind>(const Kind& each) {
          if constexpr (std::is_same_v<Kind, Normalize> || std::is_same_v<Kind, Shift>) {
            run_drafting(each, {resources_, index, floats(each.in), floats(each.out), view, stream});
          } else if constexpr (requires { this->run(each, std::declval<Call>()); }) {
            run(each, {index, batch, view, tokens, stream});
          }
        },
        op);
    finished(index, std::holds_alternative<Linear>(op) ? linears_.at(index).route(view.rows) : *routes_[index]);
  }
}

TensorView PromptPass::floats(Tensor tensor) const {
  if (!tensor) return {};
  const Rows& rows = tensors_[tensor.id];
  return {static_cast<float*>(rows.data), rows.stride, rows.cols};
}

void PromptPass::run(const Embed& op, const Call& call) const {
  run_embed(resources_.weights[op.table], call.view, call.tokens, floats(op.out), call.stream);
}

void PromptPass::run(const Linear& op, const Call& call) const {
  linears_.at(call.op).run(tensors_[op.in.id], tensors_[op.out.id], call.view.rows, scratch_, call.stream);
}

void PromptPass::run_mixer(const auto& mixer, Tensor in, Tensor out, const Call& call) const {
  const Rows &source = tensors_[in.id], &target = out ? tensors_[out.id] : Rows{.narrow = true};
  const Rows& from = source.narrow ? source : narrowed_.at(in.id);
  const Rows& to = target.narrow ? target : narrowed_.at(out.id);
  if (!source.narrow) copy_rows(source, from, call.view.rows, call.stream);
  using View = std::decay_t<decltype(mixer)>;
  const auto enqueue = visit_kernels(resources_.card, []<KernelSet kSet>() { return PromptMixer<kSet, View>::run; });
  enqueue(mixer, call.view,
          {static_cast<const Bfloat16*>(from.data), from.stride, static_cast<Bfloat16*>(to.data), to.stride, scratch_,
           resources_.card, call.stream});
  if (!target.narrow) copy_rows(to, target, call.view.rows, call.stream);
}

void PromptPass::run(const Attention& op, const Call& call) const {
  run_mixer(resources_.attention(call.op), op.in, op.out, call);
}

void PromptPass::run(const DeltaNet& op, const Call& call) const {
  run_mixer(resources_.deltanet(call.op), op.in, op.out, call);
}

void PromptPass::run(const Tap& op, const Call& call) const {
  copy_rows(tensors_[op.in.id], tensors_[op.out.id].columns(op.first_col, op.in.cols), call.view.rows, call.stream);
}

void PromptPass::run(const Select& op, const Call& call) const {
  gather_outputs(tensors_[op.in.id], tensors_[op.out.id], call.batch, call.stream);
}

}  // namespace nibble::cuda
