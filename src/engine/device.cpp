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

std::string build_fingerprint() { return cuda_fingerprint(); }
#else
std::string build_fingerprint() { return NIBBLE_VERSION; }

std::unique_ptr<Backend> make_gpu_backend(const BackendOptions& /*options*/) {
  throw InvalidInput("cannot use CUDA: {}, or try --device cpu", *why_no_gpu());
}
#endif

void check_route(const Backend& backend, const BackendOptions& options) {
  const std::string& name = options.forced_route;
  if (name.empty()) return;
  const std::span<const Route> routes = backend.routes();
  const auto route = std::ranges::find(routes, name, &Route::name);
  if (route == routes.end()) {
    std::string known;
    for (const Route& each : routes) known.append(known.empty() ? "" : ", ").append(each.name);
    throw InvalidInput("the {} back end has no route {:?}; it has {}", backend.device().backend, name, known);
  }
  if (route->unproven && std::ranges::count(options.armed_routes, name) == 0) {
    throw InvalidInput("the route {0} has not passed the self-test on this device; run `nibble selftest {0}`", name);
  }
}

}  // namespace

std::optional<std::string> why_no_gpu() {
#if NIBBLE_CUDA
  return why_no_cuda();
#else
  return "nibble was built without CUDA; rebuild with nvcc on PATH";
#endif
}

Verdicts verdicts_on(const Backend& backend, const std::string& folder) {
  return {folder, backend.device().description + ", " + build_fingerprint()};
}

std::unique_ptr<Backend> make_backend(Device device, const BackendOptions& options) {
  if (device == Device::kAuto) device = has_gpu() || !options.card.empty() ? Device::kCuda : Device::kCpu;
  if (device != Device::kCuda && !options.card.empty()) {
    throw InvalidInput("only the cuda back end can assume a card such as {:?}", options.card);
  }
  const auto make = device == Device::kCuda  ? make_gpu_backend
                    : device == Device::kCpu ? [](const BackendOptions& given) { return make_cpu_backend(given); }
                                             : make_reference_backend;
  std::unique_ptr<Backend> backend = make(options);
  BackendOptions armed = options;
  for (const Route& route : backend->routes()) {
    if (!route.unproven || options.verdict_folder.empty()) continue;
    if (verdicts_on(*backend, options.verdict_folder).passed(route.name)) armed.armed_routes.emplace_back(route.name);
  }
  check_route(*backend, armed);
  return armed.armed_routes == options.armed_routes ? std::move(backend) : make(armed);
}

}  // namespace nibble
