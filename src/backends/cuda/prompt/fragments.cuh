// Float16 matrix algebra for a warpgroup, over matrices of 64 rows: by wgmma on Hopper, and elsewhere by mma.sync, with
// each warp loading the whole right-hand side.
//
// A tile is such a matrix in shared memory, at swizzled_offset. In registers a thread holds pairs of adjacent columns:
// pair p is in row fragment_row(p) from column fragment_col(p) on, as sums 2p and 2p + 1 or as packed word p.
#pragma once

#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/ptx/store.cuh"
#include "backends/cuda/ptx/wgmma.cuh"
#include "backends/cuda/views.h"
#include "backends/cuda/warp.cuh"

namespace nibble::cuda {

constexpr int kTileRows = 64;
constexpr int kWarpgroup = 128;  // Threads.
static_assert(kTileRows == kPageTokens);

template <int kCols>
struct alignas(1024) HalfTile {
  uint8_t bytes[kTileRows * kCols * 2];

  template <typename T = uint8_t>
  __device__ T& at(int row, int col) {
    return *reinterpret_cast<T*>(bytes + swizzled_offset(kTileRows, row, col));
  }
};

// The shuffle tells the compiler that the whole warp agrees, which keeps descriptors in uniform registers.
__device__ inline int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }
__device__ inline int first_row_of_warp() { return threadIdx.x / 32 % 4 * 16; }
__device__ inline int fragment_row(int pair) { return first_row_of_warp() + lane_index() / 4 + pair % 2 * 8; }
__device__ inline int fragment_col(int pair) { return pair / 2 * 8 + lane_index() % 4 * 2; }

template <int kCols>
struct Sums {
  float values[kCols / 2];

  __device__ float2 pair(int index) const { return {values[2 * index], values[2 * index + 1]}; }
  __device__ void set_pair(int index, float2 pair) { values[2 * index] = pair.x, values[2 * index + 1] = pair.y; }
  // Replaces each pair with change(pair, index).
  template <typename Change>
  __device__ __forceinline__ void update(Change change) {
#pragma unroll
    for (int index = 0; index < kCols / 4; ++index) set_pair(index, change(pair(index), index));
  }
  __device__ __forceinline__ void clear() {
    update([](float2, int) { return float2{}; });
  }
};

template <int kCols>
struct Halves {
  static constexpr int kSteps = kCols / 16;  // An instruction takes 16 columns.

  uint32_t words[kSteps][4];

  __device__ uint32_t& word(int pair) { return words[pair / 4][pair % 4]; }

  // Rounds change(pair, index) for each pair.
  template <typename Change>
  __device__ __forceinline__ void pack(const Sums<kCols>& sums, Change change) {
#pragma unroll
    for (int index = 0; index < kCols / 4; ++index) {
      const float2 pair = change(sums.pair(index), index);
      word(index) = pack_f16(pair.x, pair.y);
    }
  }
  __device__ __forceinline__ void pack(const Sums<kCols>& sums) {
    pack(sums, [](float2 pair, int) { return pair; });
  }

  // The tile's first kCols columns.
  template <int kTileCols>
  __device__ __forceinline__ void load(HalfTile<kTileCols>& tile) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) load_matrices(words[step], address(tile, step));
  }
  __device__ __forceinline__ void store(HalfTile<kCols>& tile) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) store_matrices(address(tile, step), words[step]);
  }
  __device__ __forceinline__ void load_transposed(HalfTile<kTileRows>& tile) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) load_matrices_transposed(words[step], transposed_address(tile, step));
  }
  __device__ __forceinline__ void store_transposed(HalfTile<kTileRows>& tile) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) store_matrices_transposed(transposed_address(tile, step), words[step]);
  }

 private:
  template <int kTileCols>
  __device__ static void* address(HalfTile<kTileCols>& tile, int step) {
    return &tile.at(first_row_of_warp() + lane_index() % 16, step * 16 + lane_index() / 16 * 8);
  }
  __device__ static void* transposed_address(HalfTile<kTileRows>& tile, int step) {
    return &tile.at(step * 16 + lane_index() / 16 * 8 + lane_index() % 8, first_row_of_warp() + (lane_index() & 8));
  }
};

__device__ inline float2 operator*(float2 a, float2 b) { return {__fmul_rn(a.x, b.x), __fmul_rn(a.y, b.y)}; }
__device__ inline float2 operator*(float2 a, float b) { return a * float2{b, b}; }

// Whether a product replaces the sums or adds to them.
using Keep = gmma::ScaleOut;

namespace detail {

constexpr int kSlabBytes = kTileRows * 128;
constexpr auto kByRows = gmma::Major::K, kByCols = gmma::Major::MN;

template <typename Instruction, int kCols, typename... Operands>
__device__ __forceinline__ void issue(Sums<kCols>& sums, Keep keep, Operands... operands) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    Instruction::fma(operands..., sums.values[kIndex]..., keep);
  }
  (std::make_integer_sequence<int, kCols / 2>{});
}

// The descriptors of a tile's steps of 16 columns or rows. They differ only in the low word, which the shuffle moves
// to a uniform register, so that each costs one instruction.
class Steps {
 public:
  __device__ explicit Steps(const void* tile) {
    const uint64_t first = swizzled_descriptor(tile, kSlabBytes);
    low_ = __shfl_sync(kAllLanes, static_cast<uint32_t>(first), 0);
    high_ = first >> 32;
  }
  __device__ uint64_t cols(int step) const { return at(step / 4 * kSlabBytes + step % 4 * 32); }
  __device__ uint64_t rows(int step) const { return at(step * 16 * 128); }

 private:
  __device__ uint64_t at(uint32_t bytes) const { return uint64_t{high_} << 32 | (low_ + bytes / 16); }

  uint32_t low_;
  uint32_t high_;
};

// The same places, as this lane's addresses for load_matrices: `row` and `col` are its own within 16 × 16 values.
class LaneSteps {
 public:
  __device__ LaneSteps(const void* tile, int row, int col)
      : tile_(static_cast<const uint8_t*>(tile)), own_(swizzled_offset(kTileRows, row, col)) {}
  __device__ const void* at(int row_step, int col_step) const {
    return tile_ + (own_ ^ col_step % 4 * 32) + col_step / 4 * kSlabBytes + row_step * 16 * 128;
  }

 private:
  const uint8_t* tile_;
  uint32_t own_;
};

// One step of a warp's product. `load(b, i)` gives the two fragments for columns 16i to 16i + 15 of the sums.
template <int kCols>
__device__ __forceinline__ void add_step(Sums<kCols>& sums, Keep keep, const uint32_t (&a)[4], auto load) {
  if (keep == Keep::Zero) sums.clear();
  auto& fours = reinterpret_cast<float(&)[kCols / 8][4]>(sums.values);
#pragma unroll
  for (int i = 0; i < kCols / 16; ++i) {
    uint32_t b[4];
    load(b, i);
    mma_f16(fours[2 * i], a, b[0], b[1]);
    mma_f16(fours[2 * i + 1], a, b[2], b[3]);
  }
}

__device__ inline LaneSteps transposed_steps(const void* tile) {
  const int lane = lane_index();
  return {tile, lane / 16 * 8 + lane % 8, lane & 8};
}
__device__ inline LaneSteps plain_steps(const void* tile, int first_row = 0) {
  const int lane = lane_index();
  return {tile, first_row + lane % 16, lane / 16 * 8};
}

}  // namespace detail

// The products below only start. Call `begin_products` before a group of them and `end_products` after it, and leave
// their operands alone until `await_products` has seen the group end.
template <int... kCols>
__device__ __forceinline__ void begin_products(Sums<kCols>&... sums) {
  (pin(sums.values), ...);
  begin_group();
}
__device__ __forceinline__ void end_products() { end_group(); }

// Waits until at most kRunning groups are left, which makes these sums ready.
template <int kRunning = 0, int... kCols>
__device__ __forceinline__ void await_products(Sums<kCols>&... sums) {
  await_groups<kRunning>();
  (pin(sums.values), ...);
}

// sums (+)= a · bᵀ, over the columns that `a` has.
template <int kDepth, int kCols>
__device__ __forceinline__ void multiply_transposed(Sums<64>& sums, Keep keep, const Halves<kDepth>& a,
                                                    const HalfTile<kCols>& b) {
  if constexpr (kHopper) {
    using Instruction = gmma::MMA_64x64x16_F32F16F16_RS<detail::kByRows, detail::kByRows>;
    const detail::Steps right(&b);
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
      const auto& [a0, a1, a2, a3] = a.words[step];
      detail::issue<Instruction>(sums, step ? Keep::One : keep, a0, a1, a2, a3, right.cols(step));
    }
  } else {
    const detail::LaneSteps right = detail::transposed_steps(&b);
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
      detail::add_step(sums, step ? Keep::One : keep, a.words[step],
                       [&](auto& out, int i) { load_matrices(out, right.at(i, step)); });
    }
  }
}

// The same for two tiles, over the columns from kFirstCol on.
template <int kFirstCol = 0, int kCols>
__device__ __forceinline__ void multiply_transposed(Sums<64>& sums, Keep keep, const HalfTile<kCols>& a,
                                                    const HalfTile<kCols>& b) {
  if constexpr (kHopper) {
    using Instruction = gmma::MMA_64x64x16_F32F16F16_SS<detail::kByRows, detail::kByRows>;
    const detail::Steps left(&a), right(&b);
#pragma unroll
    for (int step = kFirstCol / 16; step < kCols / 16; ++step) {
      detail::issue<Instruction>(sums, step > kFirstCol / 16 ? Keep::One : keep, left.cols(step), right.cols(step));
    }
  } else {
    const detail::LaneSteps left = detail::plain_steps(&a, first_row_of_warp()), right = detail::transposed_steps(&b);
#pragma unroll
    for (int step = kFirstCol / 16; step < kCols / 16; ++step) {
      uint32_t own[4];
      load_matrices(own, left.at(0, step));
      detail::add_step(sums, step > kFirstCol / 16 ? Keep::One : keep, own,
                       [&](auto& out, int i) { load_matrices(out, right.at(i, step)); });
    }
  }
}

// sums (+)= a · b.
template <int kCols>
__device__ __forceinline__ void multiply(Sums<kCols>& sums, Keep keep, const Halves<kTileRows>& a,
                                         const HalfTile<kCols>& b) {
  if constexpr (kHopper) {
    using detail::kByCols, detail::kByRows;
    using Instruction =
        std::conditional_t<kCols == 64, gmma::MMA_64x64x16_F32F16F16_RS<kByRows, kByCols>,
                           std::conditional_t<kCols == 128, gmma::MMA_64x128x16_F32F16F16_RS<kByRows, kByCols>,
                                              gmma::MMA_64x256x16_F32F16F16_RS<kByRows, kByCols>>>;
    const detail::Steps right(&b);
#pragma unroll
    for (int step = 0; step < kTileRows / 16; ++step) {
      const auto& [a0, a1, a2, a3] = a.words[step];
      detail::issue<Instruction>(sums, step ? Keep::One : keep, a0, a1, a2, a3, right.rows(step));
    }
  } else {
    const detail::LaneSteps right = detail::plain_steps(&b);
#pragma unroll
    for (int step = 0; step < kTileRows / 16; ++step) {
      detail::add_step(sums, step ? Keep::One : keep, a.words[step],
                       [&](auto& out, int i) { load_matrices_transposed(out, right.at(step, i)); });
    }
  }
}

// A block's dynamic shared memory. It starts on a multiple of 1,024 bytes only in kernels with no static shared memory.
template <typename Layout>
__device__ Layout& dynamic_shared() {
  extern __shared__ __align__(1024) uint8_t tile_memory[];
  return *reinterpret_cast<Layout*>(tile_memory);
}

}  // namespace nibble::cuda
