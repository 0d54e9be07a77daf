// Vector types, and the small kernels that several operators use.

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kF32;
constexpr hn::ScalableTag<int32_t> kI32;
constexpr hn::ScalableTag<uint32_t> kU32;
constexpr hn::ScalableTag<int16_t> kI16;
constexpr hn::ScalableTag<uint16_t> kU16;
constexpr hn::ScalableTag<int8_t> kI8;
constexpr hn::ScalableTag<uint8_t> kU8;
using Reals = hn::Vec<decltype(kF32)>;
using Ints = hn::Vec<decltype(kI32)>;
using Bytes = hn::Vec<decltype(kU8)>;

// As many narrower values as a vector has floats.
template <typename T>
constexpr hn::Rebind<T, hn::ScalableTag<float>> kNarrow;

constexpr int kLanes = hn::MaxLanes(kF32);
constexpr int kVectorBytes = kLanes * sizeof(float);
constexpr int kLineBytes = host::kCacheLineBytes;
constexpr bool kManyRegisters = HWY_REGISTERS >= 32;

// The vectors of a strip that are worked on together.
constexpr int kChunkVectors = kManyRegisters ? 4 : 2;
constexpr int kChunkCols = kChunkVectors * kLanes;

// How far a stream is fetched ahead: about the bytes that one core receives within the latency of memory.
constexpr int kAheadBytes = 4096;

// Loops over registers must vanish, so that their arrays stay out of memory.
#undef NIBBLE_UNROLLED
// NOLINTNEXTLINE(bugprone-macro-parentheses): `index` is a name to declare.
#define NIBBLE_UNROLLED(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); ++index)

template <typename T>
HWY_INLINE auto load_narrow(const void* from) {
  return hn::LoadU(kNarrow<T>, static_cast<const T*>(from));
}

HWY_INLINE Reals load(const float* from) { return hn::LoadU(kF32, from); }
HWY_INLINE Reals load(const hwy::float16_t* from) { return hn::PromoteTo(kF32, load_narrow<hwy::float16_t>(from)); }
HWY_INLINE Reals all(float value) { return hn::Set(kF32, value); }
HWY_INLINE void store(Reals values, float* to) { hn::StoreU(values, kF32, to); }

// The vector at `index` of an array of `size` floats, which may end within it or before it.
HWY_INLINE Reals load(const float* array, int index, int size) {
  return HWY_LIKELY(index + kLanes <= size) ? load(array + index)
                                            : hn::LoadN(kF32, array + index, std::max(size - index, 0));
}

HWY_INLINE void store(Reals values, float* array, int index, int size) {
  if (HWY_LIKELY(index + kLanes <= size)) return store(values, array + index);
  hn::StoreN(values, kF32, array + index, std::max(size - index, 0));
}

HWY_INLINE void prefetch(const void* from, int bytes) {
  for (int line = 0; line < bytes; line += kLineBytes) hwy::Prefetch(static_cast<const char*>(from) + line);
}

// Magnitudes order as their bits do, and there a NaN is the largest: it reaches a scale, and so the output.
HWY_INLINE Ints magnitude_bits(Reals x) { return hn::BitCast(kI32, hn::Abs(x)); }

HWY_INLINE Reals sigmoid(Reals x) {
  constexpr float kLargestExponent = 87;  // Its power and that power's reciprocal are both normal floats.
  return all(1) / (all(1) + hn::Exp(kF32, hn::Min(hn::Neg(x), all(kLargestExponent))));
}

// sums = a · b, for kRows rows of `a` and kVectors vectors across the `depth` rows of `b`. Each lane adds in order, so
// its bits do not depend on kRows. `next` is null, or a matrix like `b` to fetch meanwhile.
template <int kRows, int kVectors, typename T>
HWY_INLINE void multiply_floats(const float* a, int64_t a_stride, const T* b, int b_stride, int depth,
                                Reals (&sums)[kRows][kVectors], const T* next = nullptr) {
  NIBBLE_UNROLLED(row, kRows) {
    NIBBLE_UNROLLED(vector, kVectors) { sums[row][vector] = all(0); }
  }
  for (int k = 0; k < depth; ++k, b += b_stride) {
    if (next) prefetch(next + k * b_stride, kVectors * kLanes * sizeof(T));
    Reals right[kVectors];
    NIBBLE_UNROLLED(vector, kVectors) { right[vector] = load(b + vector * kLanes); }
    NIBBLE_UNROLLED(row, kRows) {
      const Reals left = all(a[row * a_stride + k]);
      NIBBLE_UNROLLED(vector, kVectors) { sums[row][vector] = hn::MulAdd(left, right[vector], sums[row][vector]); }
    }
  }
}

float dot(const float* a, const float* b, int size) {
  Reals sum = all(0);
  for (int i = 0; i < size; i += kLanes) sum = hn::MulAdd(load(a, i, size), load(b, i, size), sum);
  return hn::ReduceSum(kF32, sum);
}

void normalise(const float* x, const Norm& norm, float* out) {
  const int size = static_cast<int>(norm.weight.size());
  const Reals factor = all(1 / std::sqrt(dot(x, x, size) / size + norm.epsilon));
  for (int i = 0; i < size; i += kLanes)
    store(load(x, i, size) * factor * load(norm.weight.data(), i, size), out, i, size);
}

void gate(const float* x, const float* gate, int size, bool silu, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    const Reals z = load(gate, i, size);
    store(load(x, i, size) * sigmoid(z) * (silu ? z : all(1)), out, i, size);
  }
}
