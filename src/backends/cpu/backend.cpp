#include "backends/cpu/backend.h"

#include <algorithm>
#include <string>
#include <unordered_map>
#include <utility>

#include "backends/cpu/operators.h"
#include "core/error.h"
#include "core/parallel.h"

namespace nibble {
namespace cpu {
namespace {

constexpr int kMaxThreads = 1024;

class CpuCompiler final : public host::Compiler {
 public:
  explicit CpuCompiler(Context context) : context_(std::move(context)) {
    context_.team = std::make_shared<Team>(context_.threads);
  }

  host::Kernel compile(const Embed& op) override {
    return [out = op.out, table = pack(op.table), context = context_](const host::Pass& pass) -> const Route& {
      context.team->run(pass.width(), [&](int row, int /*thread*/) {
        context.kernels.read_row(*table, pass.rows[row].token, pass.at(out, row));
      });
      return kEmbedRoute;
    };
  }

  host::Kernel compile(const Linear& op) override {
    std::vector<SharedPacked> segments(op.segments.size());
    std::ranges::transform(op.segments, segments.begin(), [&](const SharedWeight& weight) { return pack(weight); });
    return cpu::compile(op, std::move(segments), context_);
  }

  host::Kernel compile(const Attention& op) override { return cpu::compile(op, context_); }
  host::Kernel compile(const DeltaNet& op) override { return cpu::compile(op, context_); }

  host::RowReader row_reader(const SharedWeight& table) override {
    return
        [packed = pack(table), read = context_.kernels.read_row](int32_t row, float* out) { read(*packed, row, out); };
  }

 private:
  SharedPacked pack(const SharedWeight& weight) {
    SharedPacked& packed = packed_[weight.get()];
    if (!packed) {
      const Matrix matrix = weight->load();
      packed = std::make_shared<Packed>(matrix, context_.kernels.lanes);
      host::release_file_pages(matrix.data.get(), matrix.bytes());
    }
    return packed;
  }

  Context context_;
  std::unordered_map<const Weight*, SharedPacked> packed_;
};

class CpuBackend final : public host::HostBackend {
 public:
  CpuBackend(const BackendOptions& options, const Kernels& kernels)
      : HostBackend("cpu", options),
        kernels_(kernels),
        planner_(options),
        threads_(options.threads == 0 ? std::min(available_cores(), kMaxThreads) : options.threads) {
    if (threads_ < 1 || threads_ > kMaxThreads) {
      throw InvalidInput("cannot use {} threads; give 1 to {}, or 0 for every core", threads_, kMaxThreads);
    }
  }

  DeviceInfo device() const override {
    const std::string threads = std::to_string(threads_) + (threads_ == 1 ? " thread" : " threads");
    return describe(std::string(kernels_.target) + " CPU, " + threads);
  }

  Ceilings measure_ceilings() const override {
    constexpr int64_t kTaskBytes = 2 << 20;
    constexpr int kRounds = 1024;
    const int reads = static_cast<int>(std::max<int64_t>(8 * host::last_level_cache_bytes(), 256 << 20) / kTaskBytes);
    const int multiplications = 16 * threads_;
    const host::Buffer memory(reads * kTaskBytes, host::Buffer::Pages::kHuge);
    const auto piece = [&](int task) { return memory.data<uint8_t>() + task * kTaskBytes; };

    Team team(threads_);
    team.run(reads, [&](int task, int /*thread*/) { std::fill_n(piece(task), kTaskBytes, 1); });
    const auto read = [&](int task, int /*thread*/) { kernels_.read_memory(piece(task), kTaskBytes); };
    const auto multiply = [&](int /*task*/, int /*thread*/) { kernels_.multiply_registers(kRounds); };
    return {host::best_rate(static_cast<double>(reads * kTaskBytes), [&] { team.run(reads, read); }),
            host::best_rate(multiplications * kernels_.multiply_registers(kRounds),
                            [&] { team.run(multiplications, multiply); })};
  }

  std::span<const Route> routes() const override { return kRoutes; }

  const Route& route(const Op& op, RowKind kind, int rows) const override {
    const auto* linear = std::get_if<Linear>(&op);
    return linear ? planner_.route(*linear, kind, rows) : first_route(op);
  }

  host::Footprint footprint(const Op& op, const Limits& limits) const override {
    if (const auto* linear = std::get_if<Linear>(&op)) return cpu::footprint(*linear, context(limits));
    if (const auto* attention = std::get_if<Attention>(&op)) return cpu::footprint(*attention, context(limits));
    if (const auto* deltanet = std::get_if<DeltaNet>(&op)) return cpu::footprint(*deltanet, context(limits));
    return {};
  }

  int64_t resident_bytes(const Weight& weight) const override { return Packed::bytes(weight, kernels_.lanes); }

  std::unique_ptr<host::Compiler> compiler(const Limits& limits) const override {
    return std::make_unique<CpuCompiler>(context(limits));
  }

 private:
  Context context(const Limits& limits) const { return {kernels_, planner_, limits, threads_}; }

  const Kernels& kernels_;
  Planner planner_;
  int threads_;
};

}  // namespace
}  // namespace cpu

std::vector<std::string_view> cpu_targets() {
  std::vector<std::string_view> targets;
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) targets.push_back(kernels->target);
  return targets;
}

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options) {
  return make_cpu_backend(options, cpu_targets().front());
}

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options, std::string_view target) {
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    if (kernels->target == target) return std::make_unique<cpu::CpuBackend>(options, *kernels);
  }
  throw InvalidInput("this machine cannot run the vector target \"{}\"", target);
}

}  // namespace nibble
