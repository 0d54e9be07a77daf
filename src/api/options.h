// From the options that users give to those of the engine.
#pragma once

#include <map>
#include <string>

#include "engine/engine.h"
#include "nibble/nibble.hpp"
#include "ops/census.h"

namespace nibble {

inline const std::map<std::string, Device> kDeviceNames = {
    {"auto", Device::kAuto}, {"cuda", Device::kCuda}, {"cpu", Device::kCpu}, {"reference", Device::kReference}};

std::string_view draft_name(DraftKind kind);

// These throw InvalidInput for a value outside its range.
Device device_named(const std::string& name);
// Opens any drafter. If the options ask for a census, the engine counts in the one given.
EngineOptions engine_options(const SessionOptions& options, const Progress& progress, Census* census = nullptr);
Sampling resolve_sampling(const SamplingOptions& options, const Sampling& usual);

}  // namespace nibble
