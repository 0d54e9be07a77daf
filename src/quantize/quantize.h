#pragma once

#include <optional>
#include <string>

#include "engine/device.h"
#include "quantize/recipe.h"

namespace nibble {

struct QuantizeOptions {
  // Exactly one of these: the name of a recipe, or the most bits a weight that all tensors together may take.
  std::optional<std::string> type;
  std::optional<double> bits;

  // Calibration happens with `bits`, with a text or on request. Without a text, the model writes its own.
  std::optional<std::string> calibration_text;
  bool calibrate = false;
  int calibration_tokens = 65536;
  Device device = Device::kAuto;  // That runs the model.
  std::string work_folder;        // Calibration needs one, and goes on from what an earlier run left there.

  bool calibrates() const { return bits || calibration_text || calibrate; }
};

// Throws InvalidInput for options that suit no model.
void check_options(const QuantizeOptions& options);

// The model in other formats. Throws InvalidInput if `source` is no whole model, and for a tensor that cannot be
// encoded. Without calibration it returns at once, and tensors are encoded as they load, or copied if in their format
// already.
PlannedModel quantize(Checkpoint source, const QuantizeOptions& options, const Progress& progress = {});

}  // namespace nibble
