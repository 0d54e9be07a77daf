// From the options that users give to those of the engine. The commands' flags share these names and rules.
#pragma once

#include <map>
#include <string>

#include "engine/engine.h"
#include "nibble/nibble.hpp"

namespace nibble {

constexpr int kMaxThreads = 1024;

inline const std::map<std::string, Device> kDeviceNames = {
    {"auto", Device::kAuto}, {"cuda", Device::kCuda}, {"cpu", Device::kCpu}, {"reference", Device::kReference}};
inline const std::map<std::string, Activations> kActivationNames = {
    {"auto", Activations::kAuto}, {"16", Activations::k16}, {"8", Activations::k8}, {"4", Activations::k4}};
inline const std::map<std::string, int> kCacheBitNames = {{"16", 16}, {"8", 8}};

// `source` is auto, none, ngram, mtp, or a drafter to open.
void choose_drafter(const std::string& source, DraftOptions& options, const Progress& progress);

// These throw InvalidInput for a value outside its range.
Device device_named(const std::string& name);
EngineOptions engine_options(const SessionOptions& options, const Progress& progress);
Sampling resolve_sampling(const SamplingOptions& options, const Sampling& usual);

}  // namespace nibble
