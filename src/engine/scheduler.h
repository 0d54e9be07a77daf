#pragma once

#include <memory>

#include "engine/engine.h"
#include "engine/service.h"

namespace nibble {

struct SchedulerOptions {
  int queue = 256;       // Jobs that may wait, beyond those that run.
  double stall_ms = 70;  // What a prompt pass aims to take while answers are streaming. One page is the least.
};

// Runs jobs on a thread of its own, in shared batches and over a prefix cache. The engine's Capacity::serving says how
// many jobs run at once and what the cache may hold.
std::unique_ptr<Service> make_scheduler(Engine engine, const SchedulerOptions& options = {});

}  // namespace nibble
