#pragma once

#include "engine/engine.h"
#include "nibble/nibble.hpp"

namespace nibble {

// Tells `log` of the device, the memory plan and the drafter.
Engine start_engine(const Model& model, const EngineOptions& options, const Log& log, const Progress& progress);

}  // namespace nibble
