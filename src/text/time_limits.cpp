#include "text/time_limits.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <optional>
#include <system_error>
#include <thread>

namespace nibble {
namespace {

constexpr int kMostForks = 10;
constexpr int kStalledMs = 1000;  // Without any CPU time.

double seconds_of(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

pid_t start_child(int cpu_seconds, const std::function<void()>& work) {
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
  if (child > 0) return child;
  const rlimit cpu = {static_cast<rlim_t>(cpu_seconds), static_cast<rlim_t>(cpu_seconds)};
  const rlimit no_core = {0, 0};
  setrlimit(RLIMIT_CPU, &cpu);
  setrlimit(RLIMIT_CORE, &no_core);
  try {
    work();
  } catch (...) {
    std::_Exit(0);
  }
  std::_Exit(0);
}

// Its status, or nothing if it stalled and was killed.
std::optional<int> await(pid_t child) {
  clockid_t clock{};
  clock_getcpuclockid(child, &clock);
  int status = 0;
  double used = 0;
  for (int idle_ms = 0; waitpid(child, &status, WNOHANG) == 0;) {
    if (idle_ms == kStalledMs) {
      kill(child, SIGKILL);
      waitpid(child, nullptr, 0);
      return std::nullopt;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    const double now = seconds_of(clock);
    idle_ms = now == used ? idle_ms + 1 : 0;
    used = now;
  }
  return status;
}

}  // namespace

double thread_cpu_seconds() { return seconds_of(CLOCK_THREAD_CPUTIME_ID); }

// A lock that another thread holds at the fork, such as a static's guard, is never released in the copy.
bool finishes_within(int cpu_seconds, const std::function<void()>& work) {
  for (int forks = 0; forks < kMostForks; ++forks) {
    if (const std::optional<int> status = await(start_child(cpu_seconds, work))) return *status == 0;
  }
  throw std::system_error(std::make_error_code(std::errc::timed_out), "a trial got no CPU time");
}

}  // namespace nibble
