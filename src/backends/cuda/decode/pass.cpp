#include "backends/cuda/decode/pass.h"

#include <algorithm>

#include "backends/cuda/decode/routes.h"
#include "backends/cuda/embed.h"
#include "backends/cuda/kernel_sets.h"
#include "core/faults.h"

namespace nibble::cuda::decode {
namespace {

Fault injected_kernel_fault() {
  if (injected("shifted_activation_group")) return Fault::kShiftedOperand;
  if (injected("value_head_mapping")) return Fault::kValueHeadMapping;
  return injected("width_dependent_sum") ? Fault::kWidthDependentSum : Fault::kNone;
}

}  // namespace

Pass::Pass(const Resources& resources, const Workspace& workspace, const std::optional<Sampler>& sampler, int first_op,
           int end_op, Arena& arena)
    : resources_(resources), sampler_(sampler) {
  const std::vector<Op>& ops = resources.program.ops;
  for (int op = first_op; op < end_op;) {
    if (const auto* propose = std::get_if<Propose>(&ops[op])) proposer_.emplace(*propose, resources, arena);
    if (has_own_kernel(ops[op])) {
      steps_.emplace_back(op++);
      continue;
    }
    const int end =
        static_cast<int>(std::find_if(ops.begin() + op, ops.begin() + end_op, has_own_kernel) - ops.begin());
    const auto upload = [&](bool express) {
      TaskList list = lower(resources, workspace, op, end, express);
      const int count = static_cast<int>(list.tasks.size());
      const Launch launch{.tasks = arena.upload(list.tasks, &MemoryPlan::workspace_bytes),
                          .shares = arena.upload(list.shares, &MemoryPlan::workspace_bytes),
                          .task_count = count,
                          .arrivals = arena.take<uint32_t>(count),
                          .times = resources.options.timed ? arena.take<uint64_t>(1 + count) : nullptr,
                          .fault = injected_kernel_fault()};
      return Tasks{launch, std::move(list.ops)};
    };
    steps_.emplace_back(Run{upload(true), upload(false)});
    op = end;
  }
}

void Pass::run(const Call& call) {
  for (auto& step : steps_) std::visit([&](auto& each) { run(each, call); }, step);
}

void Pass::run(int op, const Call& call) const {
  const Op& contract = resources_.program.ops[op];
  const TensorView in = resources_.tensor(input_of(contract).value_or(Tensor{}));
  const TensorView out = resources_.tensor(output_of(contract).value_or(Tensor{}));
  const DraftingCall drafting{resources_, op, in, out, call.view, call.stream};
  std::visit(
      [&]<typename Kind>(const Kind& each) {
        if constexpr (std::is_same_v<Kind, Embed>) {
          run_embed(resources_.weights[each.table], call.view, call.tokens, out, call.stream);
        } else if constexpr (std::is_same_v<Kind, Sample>) {
          sampler_->run(call.batch, call.view, in.data, in.stride, call.mailbox, call.stream);
        } else if constexpr (std::is_same_v<Kind, Propose>) {
          proposer_->run(call.batch, call.view, call.mailbox.chosen, call.stream);
        } else if constexpr (requires { run_drafting(each, drafting); }) {
          run_drafting(each, drafting);
        }
      },
      contract);
  call.recorder.add_enqueued(op, call.rows, route(contract, 0, resources_.options));
}

void Pass::run(Run& step, const Call& call) const {
  const int width = kernel_width(call.rows, resources_.options);
  const auto launch_kernel = visit_kernels(resources_.card, [&]<KernelSet kSet>() {
    return width == 8    ? launch_tasks<kSet, 8>
           : width == 16 ? launch_tasks<kSet, 16>
           : width == 32 ? launch_tasks<kSet, 32>
                         : launch_tasks<kSet, 64>;
  });
  Tasks& tasks = width <= kMaxExpressWidth ? step.narrow : step.wide;
  Launch& launch = tasks.launch;
  launch.batch = call.view;
  for (launch.first_row = 0; launch.first_row < call.rows; launch.first_row += kMaxDecodeRows) {
    launch.batch.rows = std::min(kMaxDecodeRows, call.rows - launch.first_row);
    launch.complete += resources_.card.multiprocessors;
    launch_kernel(launch, resources_.card, call.stream);
  }
  record(tasks, width, call);
}

// The kernel's own clock times its operators; over several launches, those of the last.
void Pass::record(const Tasks& tasks, int width, const Call& call) const {
  std::vector<uint64_t> times;
  if (call.recorder.timed()) {
    times.resize(1 + tasks.ops.size());
    check(cudaMemcpyAsync(times.data(), tasks.launch.times, times.size() * sizeof(uint64_t), cudaMemcpyDeviceToHost,
                          call.stream));
  }
  for (size_t first = 0, end = 0; first < tasks.ops.size(); first = end) {
    const int op = tasks.ops[first];
    while (end < tasks.ops.size() && tasks.ops[end] == op) ++end;
    const double ms = times.empty() ? 0 : 1e-6 * static_cast<double>(times[end] - times[first]);
    call.recorder.add({op, call.rows, &route(resources_.program.ops[op], width, resources_.options), ms});
  }
  call.recorder.mark();
}

}  // namespace nibble::cuda::decode
