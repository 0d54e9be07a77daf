#include "quantize/shared_input.h"

#include <algorithm>

#include "formats/encode.h"
#include "formats/nvfp4.h"
#include "io/file.h"
#include "quantize/products.h"
#include "quantize/rounding.h"

namespace nibble {

SharedInput::SharedInput(const Gram& gram) : largest_(gram.largest()) {
  if (largest_.size() % kPanel == 0) metric_.emplace(gram.triangle(), static_cast<int>(largest_.size()));
}

Fold SharedInput::fold(const Checkpoint& weights, const ModelConfig& config, std::span<const std::string> matrices) {
  if (!metric_) return {};
  Fold fold = choose_fold(weights, config, matrices, metric_->importance());
  if (!fold.scales.empty()) metric_->rescale(fold.scales);
  for (size_t col = 0; col < fold.scales.size(); ++col) largest_[col] /= fold.scales[col];
  return fold;
}

Weight SharedInput::encode(const Weight& weight, Format format, std::span<const float> shifts) const {
  const Matrix source = weight.load();
  Matrix result = naming(weight.name, [&] {
    return metric_ ? nibble::encode(source, format, metric_->view(), shifts) : nibble::encode(source, format);
  });
  // Takes the largest input to the largest E2M1 level times the largest E4M3 scale.
  if (format == Format::kNvfp4)
    result.header.input_scale = std::ranges::max(largest_) / (Nvfp4::kLevels[7] * E4m3::kMax);
  return resident(weight.name, std::move(result));
}

}  // namespace nibble
