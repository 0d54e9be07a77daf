#include "core/parallel.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <stdexcept>
#include <thread>
#include <vector>

#include "core/team.h"

namespace nibble {
namespace {

TEST_CASE("a team runs every task once, with more threads than cores") {
  Team team(9);
  std::vector<int> calls(20);
  for (int job = 0; job < 2000; ++job) team.run(job % 20 + 1, [&](int task, int /*thread*/) { ++calls[task]; });
  for (int task = 0; task < 20; ++task) CHECK(calls[task] == 100 * (20 - task));
}

TEST_CASE("a team shares out every item once, in few ranges") {
  for (const int threads : {1, 2, 7}) {
    Team team(threads);
    for (const int count : {0, 1, 2, 6, 7, 8, 13, 14, 100, 4097}) {
      std::vector<int> calls(count);
      std::atomic<int> ranges = 0;
      team.share(count, [&](int begin, int end, int /*thread*/) {
        ++ranges;
        for (int item = begin; item < end; ++item) ++calls[item];
      });
      CHECK(std::ranges::count(calls, 1) == count);
      CHECK(ranges <= std::min(count, 13 * threads));
    }
  }
}

TEST_CASE("loops cover their ranges once, nested and from several threads") {
  constexpr int kRows = 37, kCols = 11, kRounds = 200;
  const auto sweep = [](std::vector<int>& calls) {
    for (int round = 0; round < kRounds; ++round) {
      parallel_for(kRows, 1, [&](int64_t row, int64_t /*end*/) {
        parallel_for(kCols, 4, [&](int64_t begin, int64_t end) {
          for (int64_t col = begin; col < end; ++col) ++calls.at(row * kCols + col);
        });
      });
    }
  };
  std::vector<int> mine(kRows * kCols), theirs(kRows * kCols);
  std::thread other([&] { sweep(theirs); });
  sweep(mine);
  other.join();
  CHECK(std::ranges::count(mine, kRounds) == kRows * kCols);
  CHECK(theirs == mine);
}

TEST_CASE("a loop rethrows its body's exception, and an empty one calls nothing") {
  const auto fail = [](int64_t /*begin*/, int64_t /*end*/) { throw std::runtime_error("failed"); };
  CHECK_THROWS_WITH(parallel_for(100, 1, fail), "failed");
  CHECK_NOTHROW(parallel_for(0, 1, fail));
}

}  // namespace
}  // namespace nibble
