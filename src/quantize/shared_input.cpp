#include "quantize/shared_input.h"

#include <algorithm>

#include "formats/encode.h"
#include "formats/nvfp4.h"
#include "io/file.h"
#include "quantize/products.h"
#include "quantize/rounding.h"

namespace nibble {

SharedInput::SharedInput(const Calibration& calibration, const Moments& moments) {
  const std::span<const float> largest = floats_of(moments.largest);
  if (largest.size() % kPanel == 0) {
    metric_.emplace(floats_of(moments.products), static_cast<int>(largest.size()));
    fold_ = choose_fold(calibration.source, calibration.config, moments.matrices, metric_->importance());
  }
  if (!fold_.scales.empty()) metric_->rescale(fold_.scales);
  for (size_t col = 0; col < largest.size(); ++col) {
    largest_input_ = std::max(largest_input_, largest[col] / (fold_.scales.empty() ? 1 : fold_.scales[col]));
  }
}

Matrix SharedInput::encode(const Weight& weight, Format format, std::span<const float> divisors) const {
  Matrix source = weight.load();
  // The head takes no fold, and would be large in F32.
  if (!fold_.scales.empty() || !divisors.empty()) source = rescaled(source, fold_.scales, divisors);
  Matrix result = naming(weight.name, [&] {
    return metric_ ? nibble::encode(source, format, metric_->view()) : nibble::encode(source, format);
  });
  // Takes the largest input to the largest E2M1 level times the largest E4M3 scale.
  if (format == Format::kNvfp4) result.header.input_scale = largest_input_ / (Nvfp4::kLevels[7] * E4m3::kMax);
  return result;
}

}  // namespace nibble
