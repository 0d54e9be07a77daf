#include <doctest/doctest.h>

#include <vector>

#include "backends/cuda/backend.h"
#include "backends/cuda/decode/tasks.h"
#include "backends/cuda/kernel_sets.h"
#include "core/error.h"

namespace nibble::cuda::decode {
namespace {

// Runs two empty tasks, of which the second waits for `awaited` blocks to finish the first.
void hand_over(const Card& card, uint32_t awaited) {
  constexpr int kTasks = 2;
  const Task task{.kind = Task::Kind::kFinish, .finish = {}};
  Arena arena(1 << 20);
  const Launch launch{.tasks = arena.upload(std::vector(kTasks, task)),
                      .shares = arena.take<Share>(int64_t{kTasks} * card.multiprocessors),
                      .task_count = kTasks,
                      .arrivals = arena.take<uint32_t>(kTasks),
                      .complete = awaited,
                      .patience_seconds = 1};
  visit_kernels(card, [&]<KernelSet kSet> { launch_tasks<kSet, 8>(launch, card, nullptr); });
  check(cudaDeviceSynchronize());
}

// No CUDA call succeeds after this, which is why it has a program of its own.
TEST_CASE("a wait that cannot finish ends in a device error") {
  if (const auto reason = why_no_cuda()) {
    MESSAGE("skipped: ", *reason);
    return;
  }
  cudaDeviceProp device{};
  check(cudaGetDeviceProperties(&device, 0));
  const Card card{.capability = device.major * 10 + device.minor, .multiprocessors = device.multiProcessorCount};
  CHECK_NOTHROW(hand_over(card, card.multiprocessors));
  CHECK_THROWS_WITH_AS(hand_over(card, card.multiprocessors + 1), doctest::Contains("launch failure"), DeviceError);
}

}  // namespace
}  // namespace nibble::cuda::decode
