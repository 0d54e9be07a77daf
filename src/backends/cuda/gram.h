#pragma once

#include <memory>

#include "ops/gram.h"

namespace nibble {

// In float32. The tensor never leaves the card.
std::unique_ptr<Gram> make_cuda_gram(const Gram::Shape& shape);

}  // namespace nibble
