// What reports and tests say of a program.
#pragma once

#include <string>
#include <string_view>

#include "ops/batch.h"
#include "ops/ops.h"

namespace nibble {

inline std::string_view kind_name(RowKind kind) { return kind == RowKind::kDecode ? "decode" : "prompt"; }

// An operator's kind, shape and formats, as in "swiglu 34816x5120 gqh3".
std::string describe(const Op& op);

// The index of Select, or the end of the model's pass if there is none.
int select_index(const Program& program);

}  // namespace nibble
