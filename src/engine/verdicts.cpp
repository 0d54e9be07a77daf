#include "engine/verdicts.h"

#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <functional>

#include "io/file.h"

namespace nibble {

bool Verdicts::passed(std::string_view route) const {
  const std::string wanted = text(route, true);
  std::string found(wanted.size(), '\0');
  return is_file(path(route)) && std::ifstream(path(route)).read(found.data(), std::ssize(found)) && found == wanted;
}

void Verdicts::record(std::string_view route, bool passed) const {
  std::error_code reported_by_the_file;
  std::filesystem::create_directories(folder_, reported_by_the_file);
  OutputFile file(path(route));
  file.write(0, text(route, passed));
  file.publish();
}

std::string Verdicts::path(std::string_view route) const {
  return fmt::format("{}/{}-{:016x}", folder_, route, std::hash<std::string>()(subject_));
}

std::string Verdicts::text(std::string_view route, bool passed) const {
  return fmt::format("{} {} on {}\n", route, passed ? "passed" : "has not passed", subject_);
}

}  // namespace nibble
