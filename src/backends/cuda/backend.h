#pragma once

#include <memory>
#include <optional>
#include <string>

#include "ops/backend.h"

namespace nibble {

// Why this machine cannot run the CUDA back end, if it cannot.
std::optional<std::string> why_no_cuda();

// Throws InvalidInput with that reason.
void require_cuda();

// Differs between builds whose kernels differ, and between drivers.
std::string cuda_fingerprint();

// Needs no GPU for `device`, `routes`, `route` and `plan`, which then assume the options' card or the build's first.
std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options);

}  // namespace nibble
