#pragma once

#include <functional>

namespace nibble {

double thread_cpu_seconds();

// Tries `work` in a forked copy of this process, so that it has no effect and can be stopped anywhere. True if it
// returns or throws within so much CPU time. It must not start threads. A copy that stalls is replaced.
// Throws std::system_error if none can start, or all stall.
bool finishes_within(int cpu_seconds, const std::function<void()>& work);

}  // namespace nibble
