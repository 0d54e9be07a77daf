#pragma once

#include <memory>

#include "ops/gram.h"

namespace nibble {

// In float32, for at most `max_rows` rows at a time.
std::unique_ptr<Gram> make_cuda_gram(int cols, int max_rows);

}  // namespace nibble
