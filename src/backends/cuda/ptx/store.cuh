// Conditional stores to global memory. Written in C++, each becomes a branch around its address's arithmetic.
#pragma once

#include <cstdint>

namespace nibble::cuda {

__device__ inline void store_if(bool condition, void* place, uint32_t word) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2;}" ::"r"(+condition), "l"(place),
               "r"(word));
}

__device__ inline void store_if(bool condition, void* place, uint2 pair) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3};}" ::"r"(+condition),
               "l"(place), "r"(pair.x), "r"(pair.y));
}

__device__ inline void store_if(bool condition, void* place, float2 pair) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3};}" ::"r"(+condition),
               "l"(place), "f"(pair.x), "f"(pair.y));
}

// L2 does the addition, so the thread waits for no load.
__device__ inline void add_if(bool condition, void* place, float2 pair) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.v2.f32 [%1], {%2, %3};}" ::"r"(+condition),
               "l"(place), "f"(pair.x), "f"(pair.y));
#else
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.f32 [%1], %2; @p red.global.add.f32 [%1 + 4], %3;}" ::"r"(
          +condition),
      "l"(place), "f"(pair.x), "f"(pair.y));
#endif
}

}  // namespace nibble::cuda
