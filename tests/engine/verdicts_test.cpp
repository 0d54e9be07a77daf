#include "engine/verdicts.h"

#include <doctest/doctest.h>
#include <unistd.h>

#include <filesystem>

#include "core/config.h"
#include "core/error.h"
#include "engine/device.h"
#if NIBBLE_CUDA
#include "backends/cuda/built.h"
#endif

namespace nibble {
namespace {

struct Folder {
  std::string path = std::filesystem::temp_directory_path() / ("nibble-verdicts-" + std::to_string(getpid()));

  ~Folder() { std::filesystem::remove_all(path); }
};

TEST_CASE("a verdict holds for one route and subject, until the next or until its file is damaged") {
  const Folder folder;
  const Verdicts verdicts(folder.path, "this build");
  CHECK(!verdicts.passed("a"));
  verdicts.record("a", true);
  CHECK(Verdicts(folder.path, "this build").passed("a"));
  CHECK(!Verdicts(folder.path, "another build").passed("a"));
  CHECK(!verdicts.passed("b"));
  verdicts.record("a", false);
  CHECK(!verdicts.passed("a"));
  verdicts.record("a", true);
  std::filesystem::resize_file(std::filesystem::directory_iterator(folder.path)->path(), 9);
  CHECK(!verdicts.passed("a"));
}

#if NIBBLE_CUDA && NIBBLE_PORTABLE_KERNELS
TEST_CASE("an unproven route cannot be forced without a verdict for that card") {
  const Folder folder;
  const auto force = [&](const std::string& card) {
    make_backend(Device::kCuda, {.forced_route = "linear.block_scaled", .card = card, .verdict_folder = folder.path});
  };
  CHECK_THROWS_WITH(force("sm_120"), doctest::Contains("run `nibble selftest linear.block_scaled`"));
  verdicts_on(*make_backend(Device::kCuda, {.card = "sm_120"}), folder.path).record("linear.block_scaled", true);
  CHECK_NOTHROW(force("sm_120"));
  CHECK_THROWS_AS(force("rtx5090"), InvalidInput);
}
#endif

}  // namespace
}  // namespace nibble
