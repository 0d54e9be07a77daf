// Every format as a small type, over which decoders, encoders and the repacks of the back ends are written once.
// CUDA code may include this.
//
// Each has kInfo, kFormat, kWeights, Block (the bytes of kWeights weights as they lie in a file, unaligned) and
// decode(block, i, header), which gives the float32 bits that the format specifies. Each is one of
//   FloatFormat     F32, F16, Bf16, Fp8
//   CodebookFormat  Gqh2C and the IQ2 and IQ3 types; codebook.h has their members
//   GroupedFormat   the rest; grouped.h has their members and the concepts that tell them apart.
#pragma once

#include "formats/floats.h"
#include "formats/ggml.h"
#include "formats/gqh.h"
#include "formats/iq.h"
#include "formats/nvfp4.h"

namespace nibble {

template <typename... Fs>
struct FormatList {
  static_assert(((sizeof(typename Fs::Block) == Fs::kInfo.block_bytes && alignof(typename Fs::Block) == 1) && ...));
};

// In the order of `Format`.
using Formats = FormatList<F32, F16, Bf16, Fp8, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K, Iq2Xxs, Iq2Xs,
                           Iq2S, Iq3Xxs, Iq3S, Iq4Nl, Iq4Xs, Mxfp4, Nvfp4, Gqh4, Gqh3, Gqh2H, Gqh2C>;

// Returns visitor.template operator()<F>() for the type F of `format`: visit_format(format, [&]<typename F> { ... }).
template <typename Visitor, typename First, typename... Rest>
constexpr decltype(auto) visit_format(Format format, Visitor&& visitor, FormatList<First, Rest...> /*among*/) {
  if constexpr (sizeof...(Rest) > 0) {
    if (format != First::kFormat) return visit_format(format, visitor, FormatList<Rest...>{});
  }
  return visitor.template operator()<First>();
}

template <typename Visitor>
constexpr decltype(auto) visit_format(Format format, Visitor&& visitor) {
  return visit_format(format, visitor, Formats{});
}

// The blocks that start at `bytes`.
template <typename F>
NIBBLE_HOST_DEVICE const typename F::Block* blocks_at(const uint8_t* bytes) {
  return reinterpret_cast<const typename F::Block*>(bytes);
}

}  // namespace nibble
