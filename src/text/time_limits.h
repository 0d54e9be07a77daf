#pragma once

#include <functional>

namespace nibble {

double thread_cpu_seconds();

// Tries `work` in a forked copy of this process, so that it has no effect and can be stopped anywhere. True if it
// returns or throws within so much CPU time. It must not start threads, or take locks that other threads use.
// Throws std::system_error if the copy cannot start, or stalls.
bool finishes_within(int cpu_seconds, const std::function<void()>& work);

}  // namespace nibble
