// The decode kernel: one persistent block on each multiprocessor runs a whole pass. Sixteen warps compute, and four
// serve them, on Hopper mostly with one thread each. One fetches the tasks. One streams weights and cache pages, and
// runs as far ahead as shared memory allows, through the waits between tasks. One listens for the other blocks, and
// then brings a product's operand. One clears buffers and announces finished tasks, so that no worker waits for a
// fence.
#pragma once

#include "backends/cuda/decode/attention.cuh"
#include "backends/cuda/decode/attention_heads.cuh"
#include "backends/cuda/decode/deltanet.cuh"
#include "backends/cuda/decode/finish.cuh"
#include "backends/cuda/decode/product.cuh"

namespace nibble::cuda::decode {

constexpr int kThreads = kWorkers + 128;

__device__ inline bool is_express(const Task& task) {
  return task.kind == Task::Kind::kProduct && task.product.own.express;
}

// This server is also the watchdog: whichever wait in a task cannot finish, that task's order is never released.
template <int kWidth>
__device__ __forceinline__ void fetch_orders(const Launch& launch, Shared<kWidth>& shared) {
  constexpr int kSlots = Shared<kWidth>::kTaskSlots;
  for (uint32_t index = 0; index < launch.task_count + kSlots; ++index) {
    if (index >= kSlots) shared.order_released.wait_or_fail(index - kSlots, launch.patience_seconds);
    if (index >= launch.task_count) continue;
    auto& order = shared.order(index);
    fetch(shared.order_landed[index], Transfer{&order.task, launch.tasks + index, sizeof(Task)},
          Transfer{&order.share, launch.shares + index * gridDim.x + blockIdx.x, sizeof(Share)});
  }
}

// Takes a serving thread, or warp, through the tasks. A task's barriers are reused once all servers have left it.
template <int kWidth>
__device__ __forceinline__ void serve(const Launch& launch, Shared<kWidth>& shared, auto&& visit) {
  for (uint32_t index = 0; index < launch.task_count; ++index) {
    shared.order_landed.wait(index);
    visit(index, shared.order(index).task, shared.order(index).share);
    if constexpr (!kHopper) __syncwarp();
    if (lane_index() == 0) shared.order_released[index].arrive();
  }
}

__device__ __forceinline__ void prefetch_task(const Launch& launch, const Task& task) {
  if (task.kind == Task::Kind::kRecur) prefetch_deltanet(task.recur, launch.batch);
  if (task.kind == Task::Kind::kFinish) prefetch_share(task.finish.sink.norm_weight, task.finish.sink.tensor.cols);
  if (task.kind == Task::Kind::kPrepareHeads) prefetch_attention(task.attend.op);
}

template <int kWidth>
__device__ __forceinline__ void stream_ahead(const Launch& launch, Shared<kWidth>& shared) {
  typename Shared<kWidth>::Stream::Writer stream(shared.stream);
  serve(launch, shared, [&](uint32_t index, const Task& task, const Share& share) {
    if (task.kind == Task::Kind::kProduct) {
      shared.order_landed.wait(index + 1);  // A product is never the last task.
      prefetch_task(launch, shared.order(index + 1).task);
      stream_weights<kWidth>(task.product, share, stream);
    }
    if (task.kind == Task::Kind::kAttend) {
      stream_pages(task.attend, launch.batch, stream, [&] { shared.inputs_ready.wait(index); });
    }
  });
}

template <int kWidth>
__device__ __forceinline__ void listen(const Launch& launch, Shared<kWidth>& shared) {
  uint32_t entry = 0;
  bool announced = false;  // Whether the task before is.
  serve(launch, shared, [&](uint32_t index, const Task& task, const Share& share) {
    const auto wait_for_inputs = [&] {
      while (announced && load_acquire(launch.arrivals + index - 1) != launch.complete) {
      }
      shared.inputs_ready[index].arrive_for_copiers();
    };
    if (task.kind == Task::Kind::kProduct) {
      stream_operand(launch, task.product, share, shared, entry, wait_for_inputs);
    } else {
      wait_for_inputs();
    }
    if (task.kind == Task::Kind::kJoinSplits) entry = shared.entries_read;
    announced = !is_express(task);
    // Each poll empties the first-level cache, so do not start while this block's workers may be using it.
    if (announced) shared.work_done.wait(index);
  });
}

template <int kWidth>
__device__ __forceinline__ void announce(const Launch& launch, Shared<kWidth>& shared) {
  serve(launch, shared, [&](uint32_t index, const Task& task, const Share& /*share*/) {
    if (kWidth <= kMaxExpressWidth && task.kind == Task::Kind::kProduct && task.product.after_next.express) {
      shared.inputs_ready.wait(index);
      clear<kWidth>(task.product.after_next, launch.batch.rows);
    }
    shared.work_done.wait(index);
    const bool express = is_express(task);
    __syncwarp();
    if (lane_index() == 0) {
      if (launch.times) atomicMax(reinterpret_cast<unsigned long long*>(launch.times + 1 + index), nanoseconds());
      if (!express) increment_release(launch.arrivals + index);
    }
  });
}

template <int kWidth>
__device__ __forceinline__ void work(const Launch& launch, Shared<kWidth>& shared) {
  for (Worker<kWidth> worker{launch, shared}; worker.task < launch.task_count; ++worker.task) {
    shared.order_landed.wait(worker.task);
    const auto& [task, share] = shared.order(worker.task);
    switch (task.kind) {
      case Task::Kind::kProduct: run_product(worker, task.product, share); break;
      case Task::Kind::kFinish: run_finish(worker, task.finish); break;
      case Task::Kind::kRecur: run_deltanet(worker, task.recur); break;
      case Task::Kind::kPrepareHeads: prepare_heads(worker, task.attend); break;
      case Task::Kind::kAttend: run_attention(worker, task.attend); break;
      case Task::Kind::kJoinSplits: join_splits(worker, task.attend); break;
    }
    shared.work_done[worker.task].arrive_for_warp();
  }
}

template <KernelSet, int kWidth>
__global__ void __launch_bounds__(kThreads, 1) run_tasks(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) uint8_t storage[];
  auto& shared = *reinterpret_cast<Shared<kWidth>*>(storage);
  if (threadIdx.x == 0) {
    shared.stream.init(kWorkerWarps);
    shared.order_landed.init(1);
    shared.order_released.init(3);  // The announcer stands for the workers.
    shared.inputs_ready.init(1);
    shared.work_done.init(kWorkerWarps);
    fence_async_shared();
    if (launch.times && blockIdx.x == 0) launch.times[0] = nanoseconds();
  }
  __syncthreads();

  if (Worker<kWidth>::warp() < kWorkerWarps) {
    grow_registers<112>();
    work(launch, shared);
  } else {
    shrink_registers<32>();
    const int server = threadIdx.x - kWorkers;
    const auto copies_for = [&](int warp) { return static_cast<unsigned>(server - 32 * warp) < kCopiers; };
    if (copies_for(0)) fetch_orders(launch, shared);
    if (copies_for(1)) stream_ahead(launch, shared);
    if (copies_for(2)) listen(launch, shared);
    if (server >= 96) announce(launch, shared);
    finish_fetching();
  }
}

template <KernelSet kSet, int kWidth>
void launch_tasks(const Launch& launch, const Card& card, cudaStream_t stream) {
  constexpr int kSharedBytes = sizeof(Shared<kWidth>);
  static_assert(kSet == kKernelSet && kSharedBytes <= kSharedLimit);
  const auto* kernel = reinterpret_cast<const void*>(run_tasks<kSet, kWidth>);
  allow_shared_bytes(kernel, kSharedBytes);
  // Cooperative, because the blocks wait for each other and so must all be resident.
  void* arguments[] = {const_cast<Launch*>(&launch)};
  check(cudaLaunchCooperativeKernel(kernel, card.multiprocessors, kThreads, arguments, kSharedBytes, stream));
}

}  // namespace nibble::cuda::decode
