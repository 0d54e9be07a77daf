#include "core/team.h"

#include <hwy/cache_control.h>

#include <chrono>
#include <system_error>

#include "core/error.h"

namespace nibble {
namespace {

// Longer than the gaps between the jobs of a pass, and far shorter than a time slice.
constexpr std::chrono::microseconds kSpinTime(50);
// How long an idle worker stays awake: about a prompt's largest task, because waking a core is slow. The caller never
// yields, since everyone would wait for it to get its core back.
constexpr std::chrono::microseconds kIdleTime(1000);

// Spins, yields for the rest of `awake`, and then sleeps, until the counter satisfies `ready`. Returns that value.
int await(const std::atomic<int>& counter, std::chrono::microseconds awake, bool (*ready)(int)) {
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    const int value = counter.load();
    if (ready(value)) return value;
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited < kSpinTime) {
      hwy::Pause();
    } else if (waited < awake) {
      std::this_thread::yield();
    } else {
      counter.wait(value);
    }
  }
}

}  // namespace

Team::Team(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] {
        const auto called = [](int tasks) { return tasks > 0 || tasks <= kDismissed; };
        while (await(unclaimed_, kIdleTime, called) > 0) work(thread);
      });
    }
  } catch (const std::system_error& error) {
    dismiss();
    throw InvalidInput("cannot start {} threads ({}); use fewer", threads, error.what());
  }
}

Team::~Team() { dismiss(); }

void Team::dismiss() {
  unclaimed_ = kDismissed;
  unclaimed_.notify_all();
}

void Team::run(const Job& job) {
  job_ = job;
  unfinished_ = job.tasks;
  unclaimed_ = job.tasks;
  unclaimed_.notify_all();
  work(0);
  await(unfinished_, kSpinTime, [](int tasks) { return tasks == 0; });
}

void Team::work(int thread) {
  int done = 0;
  for (int left = unclaimed_--; left > 0; left = unclaimed_--, ++done) job_.call(job_.body, job_.tasks - left, thread);
  if (done > 0 && unfinished_.fetch_sub(done) == done) unfinished_.notify_one();
}

}  // namespace nibble
