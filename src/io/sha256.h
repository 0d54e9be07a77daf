#pragma once

#include <cstddef>
#include <string>

namespace nibble {

// In hexadecimal.
std::string sha256(const void* bytes, size_t size);

}  // namespace nibble
