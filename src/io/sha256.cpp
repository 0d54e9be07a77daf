#include "io/sha256.h"

#include <fmt/ranges.h>
#include <openssl/sha.h>

#include <array>
#include <cstdint>

namespace nibble {

std::string sha256(const void* bytes, size_t size) {
  std::array<uint8_t, SHA256_DIGEST_LENGTH> digest{};
  SHA256(static_cast<const uint8_t*>(bytes), size, digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace nibble
