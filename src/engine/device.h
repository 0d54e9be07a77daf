#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/verdicts.h"
#include "ops/backend.h"

namespace nibble {

enum class Device { kAuto, kCuda, kCpu, kReference };

// Why this build can use no GPU of this machine, if it cannot.
std::optional<std::string> why_no_gpu();
inline bool has_gpu() { return !why_no_gpu(); }

// Those that a folder holds for this build and this back end's device.
Verdicts verdicts_on(const Backend& backend, const std::string& folder);

// kAuto is the GPU if there is one, and else the CPU. It arms the unproven routes that have passed the self-test.
// Throws InvalidInput if the device is absent, or the forced route absent or unarmed.
std::unique_ptr<Backend> make_backend(Device device, const BackendOptions& options);

}  // namespace nibble
