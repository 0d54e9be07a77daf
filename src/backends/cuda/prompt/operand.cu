// A block prepares one row. A warp takes a group of columns at a time, and each lane one run of it.
#include <cuda_fp8.h>

#include <algorithm>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/prompt/operand.h"
#include "backends/cuda/ptx/copy.cuh"
#include "backends/cuda/views.h"
#include "backends/cuda/warp.cuh"
#include "backends/cuda/weights/int8.h"

namespace nibble::cuda {
namespace {

constexpr int kMaxWarps = 18;
constexpr int kRunVectors = kRunCols / 4;
static_assert(kGroupCols == 32 * kRunCols);

struct Run {
  float4 vectors[kRunVectors];

  __device__ float& operator[](int col) { return reinterpret_cast<float*>(vectors)[col]; }
  __device__ float squares(float sum) const {
#pragma unroll
    for (const float4 x : vectors) sum = dot(x, x, sum);
    return sum;
  }
  __device__ float sum(float sum) const {
#pragma unroll
    for (const float4 x : vectors) sum += (x.x + x.y) + (x.z + x.w);
    return sum;
  }
  __device__ float peak() {
    float peak = 0;
#pragma unroll
    for (int col = 0; col < kRunCols; ++col) peak = fmaxf(peak, fabsf((*this)[col]));
    return peak;
  }
};

struct Statistics {
  float norm_factor;
  float squares;  // These two are of the values times the norm's weight.
  float sum;
};

// The block's row. Padding, in columns or rows, reads as zeros. Each lane keeps its first 64 bytes in registers, which
// in most models covers the row. Constructing it waits for the previous kernel.
template <bool kNarrow>
class Row {
 public:
  __device__ __forceinline__ Row(const Rows& in, const Preparation& preparation, const Operand& operand)
      : preparation_(preparation),
        operand_(operand),
        values_(reinterpret_cast<const Stored*>(in.at(blockIdx.x, 0))),
        cols_(in.cols),
        readable_cols_(blockIdx.x < operand.rows ? in.cols : 0) {
    const int line = threadIdx.x * 32;
    if (preparation.norm_weight && line < cols_) prefetch_nearby(preparation.norm_weight + line);
    follow_previous_kernel();
#pragma unroll
    for (int i = 0; i < kKept; ++i) kept_[i] = load(threadIdx.x / 32 + i * kMaxWarps);
  }

  // Calls visit(run, group) for each of the warp's groups.
  __device__ __forceinline__ void for_each_group(auto visit) {
    int group = threadIdx.x / 32;
#pragma unroll
    for (int i = 0; i < kKept; ++i, group += kMaxWarps) {
      if (group < operand_.groups()) visit(widen(kept_[i], group), group);
    }
#pragma unroll 1
    for (; group < operand_.groups(); group += kMaxWarps) visit(widen(load(group), group), group);
  }

  // Multiplies by the norm's weight, if there is one.
  __device__ void weigh(Run& run, int group) const {
    if (!preparation_.norm_weight || col(group) >= cols_) return;
#pragma unroll
    for (int i = 0; i < kRunVectors; ++i) {
      run.vectors[i] = run.vectors[i] * load4(preparation_.norm_weight + col(group) + 4 * i);
    }
  }

  __device__ __forceinline__ Statistics measure() {
    __shared__ float3 slots[kMaxWarps];
    float plain_squares = 0, squares = 0, sum = 0;
    for_each_group([&](Run run, int group) {
      if (preparation_.norm_weight) plain_squares = run.squares(plain_squares);
      weigh(run, group);
      squares = run.squares(squares), sum = run.sum(sum);
    });
    const auto reduce = [](float3 own) { return float3{warp_sum(own.x), warp_sum(own.y), warp_sum(own.z)}; };
    slots[threadIdx.x / 32] = reduce({plain_squares, squares, sum});
    __syncthreads();
    const float3 all = reduce(lane_index() < blockDim.x / 32 ? slots[lane_index()] : float3{});
    return {preparation_.norm_weight ? rsqrtf(all.x / cols_ + preparation_.epsilon) : 1, all.y, all.z};
  }

  // Writes a piece of 16 bytes of the lane's run, if the operand has its columns.
  template <Arithmetic kArithmetic>
  __device__ void store(int group, int piece, uint4 bytes) const {
    constexpr int kRunBytes = chunk_bytes(kArithmetic) / kChunkTokens / kTileCols * kRunCols;
    const int step = col(group) / kTileCols, byte = col(0) % kTileCols / kRunCols * kRunBytes + piece * 16;
    if (step >= operand_.steps) return;
    *reinterpret_cast<uint4*>(operand_.chunk(step, blockIdx.x / kChunkTokens) +
                              swizzled_offset(kChunkTokens, blockIdx.x % kChunkTokens, byte / 2)) = bytes;
  }

  __device__ void store_nvfp4(int group, uint2 codes, uint8_t scale) const {
    const int step = col(group) / kTileCols, run = col(0) % kTileCols / kRunCols, token = blockIdx.x % kChunkTokens;
    if (step >= operand_.steps) return;
    auto& chunk = *reinterpret_cast<Nvfp4Chunk*>(operand_.chunk(step, blockIdx.x / kChunkTokens));
    chunk.codes[token][Nvfp4Chunk::word(run, 0)] = codes.x;
    chunk.codes[token][Nvfp4Chunk::word(run, 1)] = codes.y;
    chunk.scales[token][run] = scale;
  }

 private:
  static constexpr int kKept = kNarrow ? 2 : 1;

  struct alignas(16) Stored {
    std::conditional_t<kNarrow, uint2, float4> vectors[kRunVectors];
  };

  __device__ static int col(int group) { return group * kGroupCols + lane_index() * kRunCols; }

  __device__ Stored load(int group) const {
    Stored stored{};
    if (col(group) < readable_cols_) stored = values_[col(group) / kRunCols];
    return stored;
  }

  __device__ Run widen(const Stored& stored, int group) const {
    Run run;
#pragma unroll
    for (int i = 0; i < kRunVectors; ++i) {
      if constexpr (kNarrow) {
        run.vectors[i] = unpack_bf16(stored.vectors[i]);
      } else {
        run.vectors[i] = stored.vectors[i];
      }
    }
    if (const int left = cols_ - col(group); cols_ % kRunCols != 0) {
#pragma unroll
      for (int i = 0; i < kRunCols; ++i) run[i] = i < left ? run[i] : 0;
    }
    return run;
  }

  const Preparation& preparation_;
  const Operand& operand_;
  const Stored* values_;
  int cols_;
  int readable_cols_;
  Stored kept_[kKept];
};

// A run as the values of E2M1 codes, and their scale.
struct Nvfp4Run {
  Run levels;
  __nv_fp8_e4m3 scale;

  // It is exact in bfloat16.
  __device__ Run values() const {
    Run run = levels;
#pragma unroll
    for (float4& x : run.vectors) x = x * static_cast<float>(scale);
    return run;
  }
  // Scaled so that 1 is the least normal float, a level has its code in its leading bits.
  __device__ uint32_t codes(int half) {
    uint32_t word = 0;
#pragma unroll
    for (int nibble = 0; nibble < 8; ++nibble) {
      const uint32_t bits = __float_as_uint(__fmul_rn(levels[Nvfp4Chunk::col(half, nibble)], 0x1p-126F));
      word |= (bits >> 22 & 7 | bits >> 28 & 8) << 4 * nibble;
    }
    return word;
  }
};

__device__ __noinline__ Nvfp4Run round_to_nvfp4(Run run, float divisor) {
#pragma unroll
  for (float4& x : run.vectors) x = unpack_bf16(pack_bf16(x));
  const __nv_fp8_e4m3 byte(__fdiv_rn(__fmul_rn(divisor, run.peak()), 6));
  const auto scale = static_cast<float>(byte);
#pragma unroll
  for (int col = 0; col < kRunCols; ++col) {
    const float exact = scale == 0 ? 0 : __fdiv_rn(__fmul_rn(run[col], divisor), scale);
    const float spacing = fabsf(exact) < 2 ? 0.5F : fabsf(exact) < 4 ? 1 : 2;
    run[col] = fminf(fmaxf(rintf(exact / spacing) * spacing, -6), 6);
  }
  return {run, byte};
}

template <bool kNarrow>
__global__ void __launch_bounds__(kMaxWarps * 32, 2) prepare_floats(Rows in, Preparation preparation, Operand operand) {
  Row<kNarrow> row(in, preparation, operand);
  const float factor = preparation.norm_weight ? row.measure().norm_factor : 1;
  row.for_each_group([&](Run run, int group) {
    row.weigh(run, group);
#pragma unroll
    for (float4& x : run.vectors) x = x * factor;
    if (preparation.float4_divisor != 0) {
      Nvfp4Run rounded = round_to_nvfp4(run, preparation.float4_divisor);
      if (operand.arithmetic == Arithmetic::kNvfp4) {
        return row.store_nvfp4(group, {rounded.codes(0), rounded.codes(1)}, rounded.scale.__x);
      }
      run = rounded.values();
    }
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      const uint2 low = pack_bf16(run.vectors[2 * piece]), high = pack_bf16(run.vectors[2 * piece + 1]);
      row.template store<Arithmetic::kBf16>(group, piece, {low.x, low.y, high.x, high.y});
    }
  });
}

// Multiplies the run by the Hadamard matrix of the weights.
__device__ __forceinline__ void turn(Run& run) {
#pragma unroll
  for (int col = 0; col < kRunCols; ++col) run[col] = hadamard_negates(col, 0) ? -run[col] : run[col];
#pragma unroll
  for (int bit = 1; bit < kRunCols; bit *= 2) {
#pragma unroll
    for (int col = 0; col < kRunCols; ++col) {
      if (col & bit) continue;
      const float a = run[col], b = run[col + bit];
      run[col] = __fadd_rn(a, b), run[col + bit] = __fsub_rn(a, b);
    }
  }
}

// The smallest unit under which no sum overflows. A sum is at most 128 · sqrt(cols) times the length of the turned row
// in units, and rounding makes a row less than a tenth longer. The floor covers values whose squares vanish.
__device__ float choose_unit(const Statistics& statistics, int cols) {
  const float unit = sqrtf(statistics.squares) * sqrtf(kRunCols * cols) * (0x1p-24F / 0.9F);
  return unit < 0x1p-70F ? 0x1p-70F : unit;  // Keeps a NaN.
}

// Of an odd number, modulo 2^32. The first guess has five right bits, and each Newton step doubles them.
__device__ uint32_t modular_inverse(uint32_t odd) {
  uint32_t inverse = 3 * odd ^ 2;
#pragma unroll
  for (int i = 0; i < 3; ++i) inverse *= 2 - odd * inverse;
  return inverse;
}

template <bool kNarrow>
__global__ void __launch_bounds__(kMaxWarps * 32, 2) prepare_int8(Rows in, Preparation preparation, Operand operand) {
  extern __shared__ uint32_t multipliers[];
  Row<kNarrow> row(in, preparation, operand);
  const Statistics statistics = row.measure();
  const float unit = choose_unit(statistics, operand.steps * kTileCols), per_unit = fast_inverse(unit);

  row.for_each_group([&](Run run, int group) {
    row.weigh(run, group);
    turn(run);
    const float peak = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(run.peak())));
    const int multiplier = __float2int_ru(peak * (per_unit * (1.0F / 127))) | 1;
    const float inverse = per_unit * fast_inverse(multiplier);
    const auto two = [&](float low, float high) {
      return __byte_perm(__float_as_uint(fmaf(low, inverse, 0x1.8p23F)),
                         __float_as_uint(fmaf(high, inverse, 0x1.8p23F)), 0x40);
    };
    const auto four = [&](float4 x) { return __byte_perm(two(x.x, x.y), two(x.z, x.w), 0x5410); };
    const uint4 bytes = {four(run.vectors[0]), four(run.vectors[1]), four(run.vectors[2]), four(run.vectors[3])};
    row.template store<Arithmetic::kInt8>(group, 0, bytes);
    if (lane_index() == 0) multipliers[group] = multiplier;
  });

  __syncthreads();
  const int chunk = blockIdx.x / kChunkTokens, position = Operand::multiplier_position(blockIdx.x % kChunkTokens);
  for (int group = threadIdx.x; group < operand.groups(); group += blockDim.x) {
    const uint32_t next = multipliers[min(group + 1, operand.groups() - 1)];
    operand.chunk_multipliers(group, kToNextGroup, chunk)[position] = multipliers[group] * modular_inverse(next);
    operand.chunk_multipliers(group, kToUnits, chunk)[position] = multipliers[group];
  }
  const float factor = statistics.norm_factor;
  if (threadIdx.x == 0)
    operand.scales[blockIdx.x] = {unit * factor, statistics.sum * factor * (kWeightOffset * kRunCols)};
}

auto kernel_for(Arithmetic arithmetic, bool narrow) {
  if (arithmetic == Arithmetic::kInt8) return narrow ? prepare_int8<true> : prepare_int8<false>;
  return narrow ? prepare_floats<true> : prepare_floats<false>;
}

}  // namespace

void prepare_operand(const Rows& in, const Preparation& preparation, const Operand& operand, const Card& card,
                     cudaStream_t stream) {
  const int blocks = operand.chunks * kChunkTokens, warps = std::min(kMaxWarps, operand.groups());
  // Blocks that start early would crowd onto the few multiprocessors that are idle then. When each could have its own,
  // ask for so much shared memory that it must.
  const int shared_bytes = blocks <= card.multiprocessors ? card.shared_bytes / 2 + 1024
                                                          : operand.groups() * static_cast<int>(sizeof(uint32_t));
  launch_overlapped(kernel_for(operand.arithmetic, in.narrow), {dim3(blocks), warps * 32, shared_bytes, stream}, in,
                    preparation, operand);
}

}  // namespace nibble::cuda
