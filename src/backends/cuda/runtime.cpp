#include "backends/cuda/runtime.h"

#include <mutex>
#include <unordered_map>

#include "core/error.h"
#include "core/math.h"

namespace nibble::cuda {

void check(cudaError_t status, const char* caller) {
  if (status == cudaSuccess) return;
  throw DeviceError("CUDA failed: {} (in {})", cudaGetErrorString(status), caller);
}

namespace {

// Asking the runtime at every launch would cost more than the launch.
cudaFuncAttributes& attributes_of(const void* kernel) {
  static std::unordered_map<const void*, cudaFuncAttributes> known;
  if (!known.contains(kernel)) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel));
    known[kernel] = attributes;
  }
  return known[kernel];
}
std::mutex attributes_mutex;

}  // namespace

void allow_shared_bytes(const void* kernel, int bytes) {
  const std::scoped_lock lock(attributes_mutex);
  int& allowed = attributes_of(kernel).maxDynamicSharedSizeBytes;
  if (bytes <= allowed) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  allowed = bytes;
}

bool can_overlap(const void* kernel) {
  const std::scoped_lock lock(attributes_mutex);
  return attributes_of(kernel).ptxVersion == 90;
}

Arena::Arena(int64_t bytes) {
  if (cudaMalloc(&base_, bytes) == cudaErrorMemoryAllocation) {
    throw OutOfMemory("the GPU could not allocate the {} bytes that the model needs", bytes);
  }
  check(cudaMemset(base_, 0, bytes));
  check(cudaDeviceSynchronize());
}

Arena::~Arena() {
  if (!planning()) cudaFree(base_);
}

void* Arena::take_bytes(int64_t bytes, const void* contents, Purpose purpose) {
  constexpr int kAlignment = 1024;
  // Distinct and not null even while planning, since null means "absent" in kernel parameters.
  const uintptr_t base = planning() ? kAlignment : reinterpret_cast<uintptr_t>(base_);
  void* piece = reinterpret_cast<void*>(base + plan_.total_bytes());  // NOLINT(performance-no-int-to-ptr)
  plan_.*purpose += round_up(bytes, kAlignment);
  if (contents && !planning()) check(cudaMemcpy(piece, contents, bytes, cudaMemcpyHostToDevice));
  return piece;
}

}  // namespace nibble::cuda
