#pragma once

#include <cctype>
#include <string>
#include <string_view>

namespace nibble {

// Of ASCII letters, for names that users may spell in any case.
inline std::string lower_case(std::string_view name) {
  std::string text(name);
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

}  // namespace nibble
