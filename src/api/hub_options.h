#pragma once

#include "io/hub.h"

namespace nibble {

// Reads the variables and the token file that the huggingface_hub package reads.
HubOptions hub_options_from_environment();

// Where the self-test's verdicts are kept: nibble/verdicts in the user's cache.
std::string verdict_folder_from_environment();

}  // namespace nibble
