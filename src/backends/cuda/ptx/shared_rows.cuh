// The product of weights in registers with rows in shared memory, by the matrix instruction that the card has.
#pragma once

#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/ptx/wgmma.cuh"
#include "backends/cuda/views.h"

namespace nibble::cuda {

// The instructions that it takes to multiply a slab of swizzled_offset.
constexpr int kSlabSlices = 4;

// Rows of 128 bytes at swizzled_offset, as mma.sync takes them, in tiles aligned to 1,024 bytes.
class LaneRows {
 public:
  // The shuffle keeps the compiler from working the address out anew at every use.
  __device__ explicit LaneRows(const void* tile) {
    const int lane = lane_index();
    address_ = __shfl_sync(kAllLanes, shared_address(tile) + swizzled_offset(8, lane % 8, lane / 8 * 8), lane);
  }

  // The B fragments of two instructions, from one half of the eight rows at this offset.
  __device__ void load(uint32_t (&out)[4], uint32_t offset, int half) const {
    load_matrices(out, (address_ ^ half * 64) + offset);
  }

 private:
  uint32_t address_;
};

// Tiles of kRows rows of bfloat16 at swizzled_offset. `multiply` adds to the sums a warp's 16 × 64 weights times one
// slab, transposed, of the tile at an offset. A whole warpgroup calls it, inside a group of products.
template <int kRows>
class WgmmaRows {
 public:
  __device__ explicit WgmmaRows(const void* tiles) : first_(__shfl_sync(kAllLanes, swizzled_descriptor(tiles), 0)) {}

  __device__ __forceinline__ void multiply(float (&sums)[kRows / 2], const uint32_t (&weights)[kSlabSlices][4],
                                           uint32_t offset, int slab) const {
#pragma unroll
    for (int slice = 0; slice < kSlabSlices; ++slice) {
      const int within = swizzled_offset(kRows, 0, slab * 64 + slice * 16);
      wgmma_bf16<kRows>(sums, weights[slice], first_ + offset / 16 + within / 16);
    }
  }

 private:
  uint64_t first_;
};

template <int kRows>
struct MmaRows : LaneRows {
  using LaneRows::LaneRows;

  __device__ __forceinline__ void multiply(float (&sums)[kRows / 2], const uint32_t (&weights)[kSlabSlices][4],
                                           uint32_t offset, int slab) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int row = 0; row < kRows; row += 8) {
        uint32_t rows[4];
        load(rows, offset + swizzled_offset(kRows, row, slab * 64), half);
        auto& four = reinterpret_cast<float(&)[4]>(sums[row / 2]);
        add_bf16(four, weights[2 * half], rows[0], rows[1]);
        add_bf16(four, weights[2 * half + 1], rows[2], rows[3]);
      }
    }
  }
};

template <int kRows>
using SharedRows = std::conditional_t<kHopper, WgmmaRows<kRows>, MmaRows<kRows>>;

}  // namespace nibble::cuda
