// Launches that overlap the end of the kernel before them, which hides most of the gap between two short kernels.
// Only code that was compiled for Hopper can; any other starts in turn.
#pragma once

#include <cuda_runtime.h>

#include "backends/cuda/runtime.h"

namespace nibble::cuda {

struct Launch {
  dim3 blocks;
  int threads;
  int shared_bytes;
  cudaStream_t stream;
};

// Every block of the kernel must call follow_previous_kernel before it touches memory that the previous kernel uses.
template <typename... Parameters>
void launch_overlapped(void (*kernel)(Parameters...), const Launch& launch, const Parameters&... parameters) {
  allow_shared_bytes(reinterpret_cast<const void*>(kernel), launch.shared_bytes);
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = can_overlap(reinterpret_cast<const void*>(kernel));
  const cudaLaunchConfig_t config{
      launch.blocks, dim3(launch.threads), static_cast<size_t>(launch.shared_bytes), launch.stream, &overlap, 1};
  check(cudaLaunchKernelEx(&config, kernel, parameters...));
}

// Waits for the previous kernel's end, and only then lets the next one start: it never overlaps two kernels back.
__device__ inline void follow_previous_kernel() {
#if __CUDA_ARCH__ == 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

}  // namespace nibble::cuda
