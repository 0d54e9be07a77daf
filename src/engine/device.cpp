#include "engine/device.h"

#include <algorithm>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/reference/backend.h"
#include "core/config.h"
#include "core/error.h"

namespace nibble {
namespace {

#if NIBBLE_CUDA
std::unique_ptr<Backend> make_gpu_backend(const BackendOptions& options) {
  if (options.card.empty()) require_cuda();  // Another card's plans need none.
  return make_cuda_backend(options);
}
#else
std::unique_ptr<Backend> make_gpu_backend(const BackendOptions& /*options*/) {
  throw InvalidInput("cannot use CUDA: nibble was built without it; rebuild with nvcc on PATH, or try --device cpu");
}
#endif

void check_route(const Backend& backend, const std::string& name) {
  if (name.empty() || std::ranges::count(backend.routes(), name, &Route::name) > 0) return;
  std::string known;
  for (const Route& route : backend.routes()) known.append(known.empty() ? "" : ", ").append(route.name);
  throw InvalidInput("the {} back end has no route {:?}; it has {}", backend.device().backend, name, known);
}

}  // namespace

bool has_gpu() {
#if NIBBLE_CUDA
  return !why_no_cuda();
#else
  return false;
#endif
}

std::unique_ptr<Backend> make_backend(Device device, const BackendOptions& options) {
  if (device == Device::kAuto) device = has_gpu() || !options.card.empty() ? Device::kCuda : Device::kCpu;
  if (device != Device::kCuda && !options.card.empty()) {
    throw InvalidInput("only the cuda back end can assume a card such as {:?}", options.card);
  }
  std::unique_ptr<Backend> backend = device == Device::kCuda  ? make_gpu_backend(options)
                                     : device == Device::kCpu ? make_cpu_backend(options)
                                                              : make_reference_backend(options);
  check_route(*backend, options.forced_route);
  return backend;
}

}  // namespace nibble
