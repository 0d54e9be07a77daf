#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "backends/cuda/gram.h"
#include "core/config.h"
#include "engine/device.h"
#include "formats/encode.h"
#include "quantize/allocation.h"
#include "quantize/output_metric.h"
#include "quantize/products.h"
#include "quantize/refit.h"
#include "quantize/rounding.h"
#include "quantize/work_folder.h"

namespace nibble {
namespace {

std::vector<float> gaussian(int count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

// Rows in which columns far apart are correlated, and differ in size.
std::vector<float> activations(int rows, int cols) {
  std::vector<float> values = gaussian(rows * cols, 1);
  for (int i = 0; i < rows * cols; ++i) {
    if (i % cols >= 37) values[i] = 0.95F * values[i - 37] + 0.3F * values[i];
  }
  for (int i = 0; i < rows * cols; ++i) values[i] *= 1 + static_cast<float>(i % cols % 5) / 4;
  return values;
}

std::vector<float> exact_products(const std::vector<float>& values, int cols) {
  std::vector<double> sums(triangle_row(cols));
  for (size_t first = 0; first < values.size(); first += cols) {
    for (int i = 0; i < cols; ++i) {
      for (int j = 0; j <= i; ++j) sums[triangle_row(i) + j] += double{values[first + i]} * values[first + j];
    }
  }
  return {sums.begin(), sums.end()};
}

// The sum of eᵀHe over the rows of `errors`.
double output_error(const std::vector<float>& products, int cols, const std::vector<float>& errors) {
  double sum = 0;
  for (const float* e = errors.data(); e < errors.data() + errors.size(); e += cols) {
    for (int i = 0; i < cols; ++i) {
      for (int j = 0; j <= i; ++j) sum += (i == j ? 1.0 : 2.0) * products[triangle_row(i) + j] * e[i] * e[j];
    }
  }
  return sum;
}

double cost_under(const ErrorMetric& metric, const std::vector<float>& errors) {
  double sum = 0;
  for (int j = 0; j < std::ssize(errors); ++j) {
    double bracket = errors[j];
    for (int k = 0; k < j; ++k) bracket += double{metric.feedback(j)[k]} * errors[k];
    sum += metric.importance[j] * bracket * bracket;
  }
  return sum;
}

// The sum of t xᵀ over the rows from `first` to `end`.
std::vector<float> exact_target_products(const std::vector<float>& targets, const std::vector<float>& values, int cols,
                                         int first, int end) {
  const size_t target_cols = targets.size() / (values.size() / cols);
  std::vector<double> sums(target_cols * cols);
  for (size_t row = first; row < static_cast<size_t>(end); ++row) {
    for (size_t i = 0; i < sums.size(); ++i) {
      sums[i] += double{targets[row * target_cols + i / cols]} * values[row * cols + i % cols];
    }
  }
  return {sums.begin(), sums.end()};
}

std::vector<float> times_rows(std::vector<float> values, const std::vector<float>& factors) {
  for (size_t i = 0; i < values.size(); ++i) values[i] *= factors[i / (values.size() / factors.size())];
  return values;
}

double relative_error(const std::vector<float>& found, const std::vector<float>& exact) {
  REQUIRE(found.size() == exact.size());
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    error += std::pow(found[i] - exact[i], 2);
    size += std::pow(exact[i], 2);
  }
  return std::sqrt(error / size);
}

void check_gram(Device device, std::unique_ptr<Gram> (*make_gram)(const Gram::Shape&)) {
  for (const Gram::Shape& shape : {Gram::Shape{1, 0, 2}, {17, 260, 514}, {300, 3, 1030}}) {
    const auto [cols, target_cols, rows] = shape;
    Program program;
    const Tensor tensor = program.tensor(cols, /*visible=*/true);
    program.ops.emplace_back(Tap{tensor, program.tensor(cols, /*visible=*/true)});
    const auto executor = make_backend(device, {})->load(program, {.pages = 1, .context = 1, .prompt_rows = rows});
    const std::vector<float> values = activations(rows, cols);
    const std::vector<float> targets = gaussian(rows * target_cols, 5);
    std::vector<float> factors(rows);
    for (int row = 0; row < rows; ++row) factors[row] = row % 3 == 0 ? 0.5F : 0.75F;
    const std::vector<float> scaled = times_rows(values, factors);

    const auto gram = make_gram(shape);
    for (const auto& [first, count] : {std::pair<size_t, size_t>(0, 1), {1, rows - 1}}) {
      executor->write(tensor, std::span(values).subspan(first * cols, count * cols));
      gram->add(*executor, tensor, std::span(factors).subspan(first, count),
                std::span(targets).subspan(first * target_cols, count * target_cols));
      if (target_cols == 0) continue;
      // These sums are all noise, so they keep the whole error of rounding both factors to int8.
      CHECK(relative_error(gram->take_target_products(), exact_target_products(times_rows(targets, factors), scaled,
                                                                               cols, first, first + count)) < 0.02);
    }

    const std::vector<float> found = gram->triangle();
    const std::vector<float> exact = exact_products(scaled, cols);
    REQUIRE(found.size() == exact.size());
    double worst = 0;
    for (int i = 0; i < cols; ++i) {
      for (int j = 0; j <= i; ++j) {
        const double size = std::sqrt(exact[triangle_row(i) + i] * exact[triangle_row(j) + j]);
        worst = std::max(worst, std::abs(found[triangle_row(i) + j] - exact[triangle_row(i) + j]) / size);
      }
    }
    CHECK(worst < 0.003);
    float largest = 0;
    for (size_t i = cols - 1; i < values.size(); i += cols) largest = std::max(largest, std::abs(values[i]));
    CHECK(gram->largest().back() == doctest::Approx(largest));
  }
}

TEST_CASE("the CPU's Gram matrix matches float64 at awkward sizes, over several batches") {
  check_gram(Device::kCpu, make_cpu_gram);
}

#if NIBBLE_CUDA
TEST_CASE("so does the GPU's" * doctest::skip(!has_gpu())) { check_gram(Device::kCuda, make_cuda_gram); }
#endif

TEST_CASE("the output metric is the damped quadratic form, also with dead channels and after rescaling") {
  constexpr int kCols = 704;
  std::vector<float> values = activations(100, kCols);  // Fewer rows than columns, so the products are singular.
  for (size_t i = 5; i < values.size(); i += kCols) values[i] = 0;
  std::vector<float> products = exact_products(values, kCols);
  OutputMetric metric(products, kCols);

  std::vector<float> diagonal(kCols);
  for (int i = 0; i < kCols; ++i) diagonal[i] = products[triangle_row(i) + i];
  std::ranges::sort(diagonal);
  for (int i = 0; i < kCols; ++i) {
    products[triangle_row(i) + i] = 1.06F * products[triangle_row(i) + i] + 0.01F * diagonal[kCols / 2];
  }
  std::vector<float> errors = gaussian(kCols, 2);
  const double expected = output_error(products, kCols, errors);
  CHECK(cost_under(metric.view(), errors) == doctest::Approx(expected).epsilon(1e-4));

  std::vector<float> scales = gaussian(kCols, 3);
  for (int i = 0; i < kCols; ++i) errors[i] *= scales[i] = std::exp(scales[i]);
  metric.rescale(scales);
  CHECK(cost_under(metric.view(), errors) == doctest::Approx(expected).epsilon(1e-4));
}

TEST_CASE("in every format, error feedback at least halves the output's error on correlated inputs") {
  constexpr int kRows = 70;
  constexpr int kCols = 512;
  const std::vector<float> products = exact_products(activations(1024, kCols), kCols);
  const OutputMetric metric(products, kCols);
  const std::vector<float> weights = gaussian(kRows * kCols, 4);
  Matrix source = borrowed("", weights).load();
  source.rows = kRows;
  source.cols = kCols;
  const auto error_of = [&](const Matrix& encoded) {
    std::vector<float> errors = decode(encoded);
    for (size_t i = 0; i < errors.size(); ++i) errors[i] -= weights[i];
    return output_error(products, kCols, errors);
  };
  for (const FormatInfo& format : all_formats()) {
    if (format.block_weights == 1 || !can_encode(format.format)) continue;
    CAPTURE(format.name);
    CHECK(error_of(encode(source, format.format, metric.view())) < 0.5 * error_of(encode(source, format.format)));
  }
}

TEST_CASE("a refit learns what the input predicts of the targets, and not their noise") {
  constexpr int kTokens = 8192;
  constexpr int kRows = 70;
  constexpr int kCols = 256;
  const std::vector<float> values = activations(kTokens, kCols);
  const std::vector<float> products = exact_products(values, kCols);
  const OutputMetric metric(products, kCols);
  const std::vector<float> weights(size_t{kRows} * kCols);  // Zero, so that their own rounding adds nothing.
  Matrix source = borrowed("", weights).load();
  source.rows = kRows;
  source.cols = kCols;
  const auto change_for = [&](const std::vector<float>& targets) {
    const std::vector<float> shifts =
        refit_shifts(metric, {exact_target_products(targets, values, kCols, 0, kTokens / 2),
                              exact_target_products(targets, values, kCols, kTokens / 2, kTokens)});
    return decode(encode(source, Format::kQ8_0, metric.view(), shifts));
  };

  const std::vector<float> planted = gaussian(kRows * kCols, 6);
  std::vector<float> targets(size_t{kTokens} * kRows);
  for (size_t i = 0; i < targets.size(); ++i) {
    const auto row = planted.begin() + i % kRows * kCols;
    targets[i] = 0.2F * std::inner_product(row, row + kCols, &values[i / kRows * kCols], 0.0F);
  }
  std::vector<float> missed = change_for(targets);
  for (size_t i = 0; i < missed.size(); ++i) missed[i] = missed[i] / 0.2F - planted[i];
  CHECK(output_error(products, kCols, missed) < 0.03 * output_error(products, kCols, planted));

  // A plain least-squares fit would change the outputs by one noise variance for each weight.
  CHECK(output_error(products, kCols, change_for(gaussian(kTokens * kRows, 7))) < 0.03 * kRows * kCols);
}

// Bits a weight, and the predicted divergence.
std::pair<double, double> outcome(const std::vector<Assignment>& assignments, const Sensitivities& sensitivities) {
  int64_t weights = 0;
  int64_t bytes = 0;
  double divergence = 0;
  for (const Assignment& assigned : assignments) {
    const Weight weight{assigned.tensor.name, assigned.format, assigned.tensor.shape};
    weights += weight.rows() * weight.cols();
    bytes += weight.bytes();
    if (sensitivities.contains(weight.name))
      divergence += sensitivities.at(weight.name) * gaussian_error(weight.format);
  }
  return {8.0 * bytes / weights, divergence};
}

TEST_CASE("every budget above one that fits also fits, however large the embedding") {
  const ModelConfig config{
      .layers = 1, .hidden = 256, .feed_forward = 256, .vocabulary = 2000, .heads = 1, .kv_heads = 1, .head_size = 256};
  CHECK_THROWS(smallest_formats(config, 3.8));
  for (int tenths = 39; tenths <= 85; ++tenths) CHECK_NOTHROW(smallest_formats(config, tenths / 10.0));
}

TEST_CASE("a budget is kept and spent, at least as well as by any pair of formats for two kinds of layer") {
  const ModelConfig config{.architecture = "llama",
                           .layers = 12,
                           .hidden = 256,
                           .feed_forward = 256,
                           .vocabulary = 32,
                           .heads = 1,
                           .kv_heads = 1,
                           .head_size = 256};
  for (const double bits : {3.0, 4.4, 5.0}) {
    std::vector<Assignment> assignments = smallest_formats(config, bits);
    Sensitivities sensitivities;
    for (const Assignment& assigned : assignments) {
      const std::string& name = assigned.tensor.name;
      if (is_allocated(assigned.tensor, config)) sensitivities[name] = block_of(name) % 2 == 0 ? 1 : 16;
    }
    allocate_bits(sensitivities, bits, assignments);
    const auto [spent, divergence] = outcome(assignments, sensitivities);
    CHECK(spent <= bits);
    CHECK(spent > bits - 0.02);

    using enum Format;
    for (const Format even : {kIq2Xxs, kIq2Xs, kIq2S, kGqh3, kGqh4, kQ5K, kQ6K}) {
      for (const Format odd : {kIq2Xxs, kIq2Xs, kIq2S, kGqh3, kGqh4, kQ5K, kQ6K}) {
        for (Assignment& assigned : assignments) {
          if (is_allocated(assigned.tensor, config)) assigned.format = block_of(assigned.tensor.name) % 2 ? odd : even;
        }
        const auto [other_spent, other_divergence] = outcome(assignments, sensitivities);
        CHECK((other_spent > bits || other_divergence >= divergence));
      }
    }
  }
}

}  // namespace
}  // namespace nibble
