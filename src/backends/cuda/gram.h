#pragma once

#include <memory>

#include "ops/gram.h"

namespace nibble {

// In float32. The rows never leave the card.
std::unique_ptr<Gram> make_cuda_gram(int cols);

}  // namespace nibble
