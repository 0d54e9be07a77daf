#pragma once

#include <functional>
#include <string_view>

#include "engine/device.h"
#include "models/model.h"
#include "quantize/calibration.h"

namespace nibble {

// The windows that hold at least `tokens`, spread evenly over the text, or all that a shorter text has. Throws
// InvalidInput if it has none.
Windows cut_windows(const Model& model, std::string_view text, int tokens);

// Adds to `windows` until there are as many. The model writes them itself: answers to varied requests, and documents of
// varied kinds. Calls `keep` whenever it has added some.
void generate_windows(const Model& model, Device device, int tokens, const Progress& progress, Windows& windows,
                      const std::function<void()>& keep);

}  // namespace nibble
