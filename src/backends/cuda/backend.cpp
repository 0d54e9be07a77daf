#include "backends/cuda/backend.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>

#include "backends/cuda/ceilings.h"
#include "backends/cuda/decode/routes.h"
#include "backends/cuda/executor.h"
#include "backends/cuda/kernel_sets.h"
#include "backends/cuda/prompt/routes.h"
#include "core/error.h"

namespace nibble {
namespace cuda {
namespace {

// The driver loads kernels and gives them their stacks on first use, after the plan has been checked.
constexpr int64_t kDriverReserveBytes = 256 << 20;

const cudaDeviceProp& properties() {
  static const cudaDeviceProp kProperties = [] {
    cudaDeviceProp found{};
    check(cudaGetDeviceProperties(&found, 0));
    return found;
  }();
  return kProperties;
}

Card real_card() {
  const cudaDeviceProp& found = properties();
  return {.capability = found.major * 10 + found.minor,
          .shared_bytes = static_cast<int>(found.sharedMemPerBlockOptin),
          .multiprocessors = found.multiProcessorCount,
          .memory_bytes = static_cast<int64_t>(found.totalGlobalMem)};
}

Card choose_card(const std::string& name) {
  if (why_no_cuda()) return assume_card(name.empty() ? fmt::format("sm_{}", built_capabilities()[0]) : name, nullptr);
  const Card real = real_card();
  return name.empty() ? real : assume_card(name, &real);
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(BackendOptions options)
      : options_(std::move(options)),
        routes_(decode::routes().begin(), decode::routes().end()),
        card_(choose_card(options_.card)) {
    std::ranges::copy(prompt_routes(card_), std::back_inserter(routes_));
  }

  DeviceInfo device() const override {
    DeviceInfo info{"cuda", fmt::format("an assumed {}", options_.card), card_.memory_bytes};
    if (!why_no_cuda()) {
      size_t free = 0, total = 0;
      check(cudaMemGetInfo(&free, &total));
      const std::string_view name = properties().name;
      info = {"cuda", options_.card.empty() ? std::string(name) : fmt::format("{}, as {}", name, options_.card),
              std::min(static_cast<int64_t>(free), card_.memory_bytes), properties().l2CacheSize};
    }
    info.free_bytes = std::max<int64_t>(0, info.free_bytes - kDriverReserveBytes);
    return info;
  }

  Ceilings measure_ceilings() const override {
    require_cuda();
    return visit_kernels(card_, [&]<KernelSet kSet>() { return cuda::measure_ceilings<kSet>(card_); });
  }

  std::span<const Route> routes() const override { return routes_; }

  const Route& route(const Op& op, RowKind kind, int rows) const override {
    if (kind == RowKind::kPrompt && !std::holds_alternative<Sample>(op)) return prompt_route(op, rows, options_, card_);
    return decode::route(op, decode::kernel_width(rows, options_), options_);
  }

  MemoryPlan plan(const Program& program, const Limits& limits) const override {
    return plan_executor(program, limits, options_, card_);
  }

 private:
  std::unique_ptr<Executor> create(const Program& program, const Limits& limits,
                                   const Progress& progress) const override {
    require_cuda();
    return make_executor(program, limits, options_, card_, progress);
  }

  BackendOptions options_;
  std::vector<Route> routes_;
  Card card_;
};

}  // namespace
}  // namespace cuda

std::optional<std::string> why_no_cuda() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    return fmt::format("no GPU with a driver for CUDA 13 was found ({})", cudaGetErrorString(status));
  }
  const int capability = cuda::real_card().capability;
  if (cuda::is_built_for(capability)) return std::nullopt;
  const std::string card = fmt::format("the {} is sm_{}", cuda::properties().name, capability);
  if (capability < 80) return card + ", and the kernels need sm_80 (Ampere) or later";
  return fmt::format("{}, and this build is for sm_{}; configure it with -DNIBBLE_CARDS=sm_{}", card,
                     fmt::join(cuda::built_capabilities(), ", sm_"), capability);
}

std::string cuda_fingerprint() {
  int driver = 0;
  cuda::check(cudaDriverGetVersion(&driver));
  return fmt::format("kernels {}, driver {}", NIBBLE_KERNELS_HASH, driver);
}

void require_cuda() {
  if (const auto reason = why_no_cuda()) throw InvalidInput("cannot use CUDA: {}; try --device cpu", *reason);
}

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options) {
  return std::make_unique<cuda::CudaBackend>(options);
}

}  // namespace nibble
