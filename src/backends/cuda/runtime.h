#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

#include "backends/cuda/card.h"
#include "ops/backend.h"

namespace nibble::cuda {

// Throws DeviceError unless the call succeeded. Clang 14, which lints this, lacks std::source_location.
void check(cudaError_t status, const char* caller = __builtin_FUNCTION());

// Lets a kernel be launched with this much dynamic shared memory. The limit belongs to the whole process, so it only
// ever rises: another thread may be about to launch with more.
void allow_shared_bytes(const void* kernel, int bytes);

// Whether the code that this card runs for a kernel can wait for the previous kernel by itself.
bool can_overlap(const void* kernel);

// Owners of the runtime's handles, which convert to them.
template <typename Handle, auto kCreate, unsigned kFlags, auto kDestroy>
class Owned {
 public:
  Owned() { check(kCreate(&handle_, kFlags)); }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() { kDestroy(handle_); }
  operator Handle() const { return handle_; }

 private:
  Handle handle_{};
};
using Stream = Owned<cudaStream_t, cudaStreamCreateWithFlags, cudaStreamNonBlocking, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventCreateWithFlags, cudaEventDisableTiming, cudaEventDestroy>;
using TimedEvent = Owned<cudaEvent_t, cudaEventCreateWithFlags, cudaEventDefault, cudaEventDestroy>;

// Host memory that the device reads and writes at the same address.
template <typename T>
class PinnedArray {
 public:
  explicit PinnedArray(int64_t count) { check(cudaHostAlloc(&data_, count * sizeof(T), cudaHostAllocMapped)); }
  PinnedArray(const PinnedArray&) = delete;
  PinnedArray& operator=(const PinnedArray&) = delete;
  ~PinnedArray() { cudaFreeHost(data_); }
  T* get() const { return static_cast<T*>(data_); }

 private:
  void* data_ = nullptr;
};

// All of an executor's device memory, handed out from one zeroed allocation. An executor is laid out twice: first in
// an arena without memory, whose totals are the memory plan, and then in one of that size. So the plan is exact.
class Arena {
 public:
  using Purpose = int64_t MemoryPlan::*;

  Arena() = default;
  explicit Arena(int64_t bytes);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // While only planning, the pointers lead nowhere: make no CUDA call and read no weight.
  bool planning() const { return base_ == nullptr; }
  const MemoryPlan& plan() const { return plan_; }

  template <typename T>
  T* take(int64_t count, Purpose purpose = &MemoryPlan::workspace_bytes) {
    return static_cast<T*>(take_bytes(count * sizeof(T), nullptr, purpose));
  }
  // Null for an empty vector.
  template <typename T>
  const T* upload(const std::vector<T>& values, Purpose purpose = &MemoryPlan::weight_bytes) {
    return values.empty() ? nullptr : static_cast<T*>(take_bytes(values.size() * sizeof(T), values.data(), purpose));
  }

 private:
  void* take_bytes(int64_t bytes, const void* contents, Purpose purpose);

  void* base_ = nullptr;
  MemoryPlan plan_;
};

}  // namespace nibble::cuda
