#pragma once

#include "io/hub.h"

namespace nibble {

// Reads the variables and the token file that the huggingface_hub package reads.
HubOptions hub_options_from_environment();

}  // namespace nibble
