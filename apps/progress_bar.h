#pragma once

#include "core/progress.h"

namespace nibble {

// Shows progress on standard error: a bar with the time left on a terminal, and elsewhere a line for each task and
// then one a minute.
Progress progress_bar();

}  // namespace nibble
