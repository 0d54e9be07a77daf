#include "bench/provenance.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "core/config.h"
#include "core/error.h"
#include "core/parallel.h"
#include "io/file.h"
#include "io/sha256.h"

namespace nibble {
namespace {

// From nvml.h, which a build without CUDA lacks.
constexpr int kSuccess = 0;
constexpr int kInsufficientSize = 7;
constexpr int kFunctionNotFound = 13;
constexpr int kSmClock = 1;
constexpr int kMemoryClock = 2;
constexpr int kCoreSensor = 0;

}  // namespace

Json describe_build() {
  const Bytes program = map_file("/proc/self/exe");
  return {{"version", NIBBLE_VERSION}, {"compiler", __VERSION__}, {"sha256", sha256(program.data.get(), program.size)}};
}

std::string weights_digest(const Checkpoint& checkpoint) {
  std::vector<std::string> lines(checkpoint.tensors.size());
  parallel_for(std::ssize(lines), 1, [&](int64_t index, int64_t /*end*/) {
    const Weight& weight = checkpoint.tensors[index];
    const Matrix matrix = weight.load();
    const Header& header = matrix.header;
    lines[index] = fmt::format("{} {} {} {} {} {} {} {} {}", weight.name, info(weight.format).name, weight.shape,
                               header.scale, header.input_scale, header.divides, header.grid, matrix.row_scales,
                               sha256(matrix.data.get(), matrix.bytes()));
  });
  std::ranges::sort(lines);
  const std::string text = fmt::format("{}", fmt::join(lines, "\n"));
  return sha256(text.data(), text.size());
}

template <typename... Arguments>
int GpuMonitor::call(const char* function, Arguments... arguments) const {
  const auto address = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_.get(), function));
  return address ? address(arguments...) : kFunctionNotFound;
}

GpuMonitor::GpuMonitor(const std::string& gpu) {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NODELETE);
  if (!library) return;
  library_.reset(library, dlclose);
  if (call("nvmlInit_v2") != kSuccess) return;
  unsigned index = 0;
  const bool is_index = std::from_chars(gpu.data(), gpu.data() + gpu.size(), index).ec == std::errc();
  const int status = is_index ? call("nvmlDeviceGetHandleByIndex_v2", index, &device_)
                              : call("nvmlDeviceGetHandleByUUID", gpu.c_str(), &device_);
  if (status != kSuccess) device_ = nullptr;
}

Json GpuMonitor::state() const {
  if (!device_) return nullptr;
  const auto text = [&](const char* function, auto... leading) {
    std::array<char, 96> value{};
    return call(function, leading..., value.data(), unsigned{value.size()}) == kSuccess ? Json(value.data()) : Json();
  };
  const auto number = [&](const char* function, int which) {
    unsigned value = 0;
    return call(function, device_, which, &value) == kSuccess ? Json(value) : Json();
  };
  return {{"name", text("nvmlDeviceGetName", device_)},
          {"driver", text("nvmlSystemGetDriverVersion")},
          {"sm_mhz", number("nvmlDeviceGetClockInfo", kSmClock)},
          {"memory_mhz", number("nvmlDeviceGetClockInfo", kMemoryClock)},
          {"celsius", number("nvmlDeviceGetTemperature", kCoreSensor)}};
}

void GpuMonitor::refuse_if_shared(int expected) const {
  if (!device_) return;
  unsigned processes = 0;  // With no room for the list, the call gives its length.
  const int status = call("nvmlDeviceGetComputeRunningProcesses_v3", device_, &processes, static_cast<void*>(nullptr));
  if (status != kSuccess && status != kInsufficientSize) {
    throw Error("refused: the driver does not say who holds the GPU (NVML error {}); --shared-gpu measures anyway",
                status);
  }
  if (static_cast<int>(processes) > expected) {
    throw Error("refused: another process holds the GPU ({} do, and {} should); stop it, or pass --shared-gpu",
                processes, expected);
  }
}

}  // namespace nibble
