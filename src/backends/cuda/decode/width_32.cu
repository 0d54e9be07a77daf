#include "backends/cuda/decode/kernel.cuh"

namespace nibble::cuda::decode {
template void launch_tasks<kKernelSet, 32>(const Launch&, const Card&, cudaStream_t);
}
