// The suite itself, on every back end.
#include "selftest/suite.h"

#include <doctest/doctest.h>
#include <fmt/ranges.h>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/reference/backend.h"
#include "core/config.h"
#if NIBBLE_CUDA
#include "backends/cuda/built.h"
#endif

namespace nibble::selftest {
namespace {

void check_cases(const Suite& suite) {
  for (const Case& test : suite.cases) {
    const Outcome outcome = run(suite, test);
    CHECK_MESSAGE(outcome.passed(), fmt::format("{}: {}", test.name, fmt::join(outcome.messages, "\n")));
  }
}

void check_coverage(const Suite& suite) {
  const std::vector<std::string> gaps = find_gaps(suite);
  CHECK_MESSAGE(gaps.empty(), fmt::format("{}", fmt::join(gaps, "\n")));
  std::set<std::string> names;
  for (const Case& test : suite.cases) CHECK_MESSAGE(names.insert(test.name).second, test.name);
}

TEST_CASE("the reference back end passes") {
  const Suite suite = make_suite("reference", make_reference_backend);
  check_coverage(suite);
  check_cases(suite);
}

// tests/cpu runs them, on every vector target.
TEST_CASE("every cpu route and threshold has a case") {
  check_coverage(make_suite("cpu", [](const BackendOptions& options) { return make_cpu_backend(options); }));
}

#if NIBBLE_CUDA
TEST_CASE("every cuda route and threshold has a case") { check_coverage(make_suite("cuda", make_cuda_backend)); }

#if NIBBLE_PORTABLE_KERNELS
TEST_CASE("so have those of sm_120, which has every portable route") {
  check_coverage(make_suite("cuda", [](BackendOptions options) {
    options.card = "sm_120";
    return make_cuda_backend(options);
  }));
}
#endif

TEST_CASE("the cuda back end passes") {
  if (const auto reason = why_no_cuda()) {
    MESSAGE("skipped: ", *reason);
    return;
  }
  check_cases(make_suite("cuda", make_cuda_backend));
}
#else
TEST_CASE("the cuda back end passes") { MESSAGE("skipped: built without CUDA"); }
#endif

}  // namespace
}  // namespace nibble::selftest
