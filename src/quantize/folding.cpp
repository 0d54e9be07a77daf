#include "quantize/folding.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/parallel.h"
#include "quantize/calibration.h"

namespace nibble {
namespace {

// A group's step grows with its mean of s²σ², where σ is a column's size, and a column's error costs D / s². The
// product of the two is least at s = (D / σ²)^¼. A step really follows its group's extremes, so a little less
// measures better.
constexpr double kExponent = 0.2;
// Around the median. Beyond this the tensor that takes the division would outrun its own scales.
constexpr float kLeastScale = 1.0F / 8;
constexpr float kMostScale = 64;

// What makes a matrix's input, and which of its channels each column reads.
struct Maker {
  std::vector<std::string> tensors;
  std::function<int(int col)> channel = [](int col) { return col; };
};

Maker maker_of(const std::string& matrix, const ModelConfig& config) {
  const auto is = [&](const std::string& name) { return matrix.ends_with("." + name + ".weight"); };
  const auto beside = [&](std::string_view name, const char* kind = ".weight") {
    return matrix.substr(0, matrix.find('.', std::size("blk.")) + 1).append(name).append(kind);
  };
  if (is("attn_q") || is("attn_qkv")) return {{beside("attn_norm")}};
  if (is("ffn_gate")) return {{beside(config.feed_forward_norm)}};
  if (is("ffn_down")) return {{beside("ffn_up")}};
  if (is("ssm_out")) return {{beside("ssm_norm")}, [size = config.deltanet.value_size](int col) { return col % size; }};
  if (!is("attn_output")) return {};
  Maker values{{beside("attn_v")}, [size = config.head_size, sharing = config.heads / config.kv_heads](int col) {
                 return col / size / sharing * size + col % size;
               }};
  if (config.qkv_bias) values.tensors.push_back(beside("attn_v", ".bias"));
  return values;
}

// Each column's share of the matrix's squared weights, from enough of its rows.
std::vector<double> column_shares(const Matrix& matrix) {
  constexpr int64_t kMostRows = 8192;
  std::vector<double> shares(matrix.cols);
  std::vector<float> weights(matrix.cols);
  const int64_t rows = std::min(kMostRows, matrix.rows);
  for (int64_t row = 0; row < rows; ++row) {
    decode_row(matrix, row * matrix.rows / rows, weights);
#pragma omp simd
    for (int64_t col = 0; col < matrix.cols; ++col) shares[col] += weights[col] * weights[col];
  }
  const double total = std::reduce(shares.begin(), shares.end());
  for (double& share : shares) share = total > 0 ? share / total : 0;
  return shares;
}

}  // namespace

Fold choose_fold(const Checkpoint& source, const ModelConfig& config, std::span<const std::string> matrices,
                 std::span<const float> importance) {
  const int cols = static_cast<int>(importance.size());
  const auto [tensors, channel] = maker_of(matrices.front(), config);
  if (tensors.empty()) return {};

  const int channels = channel(cols - 1) + 1;
  std::vector<double> costs(channels);
  std::vector<double> sizes(channels);
  for (int col = 0; col < cols; ++col) costs[channel(col)] += importance[col];
  for (const std::string& name : matrices) {
    const Matrix matrix = source.find(name)->load();
    const std::vector<double> shares = column_shares(matrix);
    for (int col = 0; col < cols; ++col) sizes[channel(col)] += shares[col] * static_cast<double>(matrix.rows);
  }

  Fold fold{{matrices.begin(), matrices.end()}, std::vector<float>(cols), tensors, std::vector<float>(channels)};
  std::vector<float> live;
  for (int index = 0; index < channels; ++index) {
    if (sizes[index] > 0) live.push_back(fold.divisors[index] = std::pow(costs[index] / sizes[index], kExponent));
  }
  std::ranges::sort(live);
  for (float& divisor : fold.divisors) {
    divisor = divisor > 0 ? std::clamp(divisor / live[live.size() / 2], kLeastScale, kMostScale) : 1;
  }
  for (int col = 0; col < cols; ++col) fold.scales[col] = fold.divisors[channel(col)];
  return fold;
}

void apply_fold(const Fold& fold, Checkpoint& weights) {
  const auto rescale = [](Weight& weight, const std::vector<float>& scales, const std::vector<float>& divisors) {
    weight.format = Format::kF32;
    weight.load = [load = weight.load, scales, divisors] { return rescaled(load(), scales, divisors); };
  };
  for (const std::string& name : fold.matrices) rescale(tensor_in(weights, name), fold.scales, {});
  for (const std::string& name : fold.tensors) {
    Weight& weight = tensor_in(weights, name);
    weight.shape.size() > 1 ? rescale(weight, {}, fold.divisors) : rescale(weight, inverses(fold.divisors), {});
  }
}

std::vector<float> inverses(std::vector<float> values) {
  for (float& value : values) value = 1 / value;
  return values;
}

Matrix rescaled(const Matrix& matrix, std::span<const float> scales, std::span<const float> divisors) {
  std::vector<float> factors(scales.begin(), scales.end());
  factors.resize(matrix.cols, 1);
  Matrix result{Format::kF32, matrix.rows, matrix.cols};
  auto* const values = reinterpret_cast<float*>(allocate(result));
  parallel_for(matrix.rows, rows_per_task(matrix.cols), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const std::span weights(values + row * matrix.cols, matrix.cols);
      decode_row(matrix, row, weights);
      const float inverse = divisors.empty() ? 1 : 1 / divisors[row];
#pragma omp simd
      for (size_t col = 0; col < weights.size(); ++col) weights[col] *= factors[col] * inverse;
    }
  });
  return result;
}

}  // namespace nibble
