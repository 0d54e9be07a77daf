#pragma once

#include <string>
#include <string_view>

namespace nibble {

// What the self-test has found of the unproven routes of one build on one device: a small file for each.
class Verdicts {
 public:
  // `subject` names the build and the device.
  Verdicts(std::string folder, std::string subject) : folder_(std::move(folder)), subject_(std::move(subject)) {}

  // False if there is no verdict, or if it cannot be read.
  bool passed(std::string_view route) const;
  // Throws if the folder cannot be written.
  void record(std::string_view route, bool passed) const;

 private:
  std::string path(std::string_view route) const;
  std::string text(std::string_view route, bool passed) const;

  std::string folder_;
  std::string subject_;
};

}  // namespace nibble
