#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <limits>
#include <thread>
#include <vector>

namespace nibble {

// The caller and some workers, who share out the tasks of one job at a time. A job ends when its tasks are done, not
// when every thread has arrived, so a worker that has lost its core between tasks holds nobody up.
class Team {
 public:
  explicit Team(int threads);
  ~Team();

  // Calls body(task, thread) for each task below `tasks`, starting them in order. The body must not throw.
  template <typename Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1) return body(0, 0);
    run({tasks, &body,
         [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); }});
  }

  // Calls body(begin, end, thread) on ranges that cover the items below `count`. Long ranges come first, so that a
  // thread reads memory in few streams, and short ones last, so that all finish together: each round gives out half of
  // what is left, in a range for each thread, and the last few items go singly.
  template <typename Body>
  void share(int count, const Body& body) {
    const int threads = static_cast<int>(workers_.size()) + 1;
    const int rounds = std::bit_width<unsigned>(count / threads);
    run(rounds * threads + (count >> rounds), [&](int task, int thread) {
      const int round = std::min(task / threads, rounds);
      const int left = count >> round;
      const int64_t items = round < rounds ? left - left / 2 : threads;
      const auto border = [&](int index) { return static_cast<int>(count - left + items * index / threads); };
      const int index = task - round * threads;
      if (border(index) < border(index + 1)) body(border(index), border(index + 1), thread);
    });
  }

 private:
  struct Job {
    int tasks;
    const void* body;
    void (*call)(const void* body, int task, int thread);
  };
  // A thread that comes too late for a task takes `unclaimed_` below zero, but never near this.
  static constexpr int kDismissed = std::numeric_limits<int>::min() / 2;

  void run(const Job& job);
  void work(int thread);
  void dismiss();

  Job job_ = {};                                // Read only by a thread that has claimed a task.
  alignas(64) std::atomic<int> unclaimed_ = 0;  // Each on a cache line of its own.
  alignas(64) std::atomic<int> unfinished_ = 0;
  std::vector<std::jthread> workers_;
};

}  // namespace nibble
