// Embed, Linear, Tap and Select in float64. Beside each value goes a variance: the sum of the squares of the largest
// errors that the route's roundings can cause in it. Such errors are independent, so they grow with the root of the
// number of terms, and a bound of a few deviations is far tighter than one from the norms of row and input.
#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <tuple>

#include "core/parallel.h"
#include "formats/nvfp4.h"
#include "ops/turn.h"
#include "selftest/oracle.h"

namespace nibble::selftest {
namespace {

// A rounding's root mean square is 0.43 of its largest error. A route may round a weight three times (level, scale,
// product) and an activation twice, which puts the dense bound beyond seven true deviations. A single term gets the
// worst case of three roundings.
constexpr double kDenseDeviations = 5;
constexpr double kOneHotDeviations = 3;
constexpr double kFloatError = unit_error(Rounding::kFloat32);

constexpr double square(double value) { return value * value; }

struct Uncertain {
  std::vector<double> values;
  std::vector<double> variances;

  explicit Uncertain(size_t cols = 0) : values(cols), variances(cols) {}
};

// The largest error of rounding each value once, when `group` neighbours set its magnitude.
template <typename T>
std::vector<T> rounding_errors(std::span<const T> values, Rounding rounding, size_t group) {
  const T least = rounding == Rounding::kFloat16 ? 0x1p-25 : 0;
  std::vector<T> errors(values.size());
  for (size_t first = 0; first < values.size(); first += group) {
    const size_t count = std::min(group, values.size() - first);
    T largest = 0;
    for (const T value : values.subspan(first, count)) largest = std::max(largest, std::abs(value));
    std::fill_n(&errors[first], count, largest == 0 ? 0 : std::max<T>(unit_error(rounding) * largest, least));
  }
  return errors;
}

// The most values that a route may give one scale.
size_t scale_group(Rounding rounding) {
  switch (rounding) {
    case Rounding::kInt8: return 256;
    case Rounding::kFloat4: return 16;
    default: return 1;
  }
}

// The largest magnitude of a row under the turn, scaled to keep lengths.
float turned_peak(std::span<const float> row) {
  float peak = 0;
  for (size_t first = 0; first < row.size(); first += kRunCols) {
    for (int index = 0; index < kRunCols; ++index) {
      float sum = 0;
      for (int col = 0; col < kRunCols && first + col < row.size(); ++col) {
        sum += hadamard_negates(col, index) ? -row[first + col] : row[first + col];
      }
      peak = std::max(peak, std::abs(sum));
    }
  }
  return peak / std::sqrt(float{kRunCols});
}

std::vector<float> weight_errors(std::span<const float> row, Format format, Rounding rounding) {
  if (rounding == Rounding::kInt8Rows) return std::vector<float>(row.size(), unit_error(rounding) * turned_peak(row));
  const bool exact = rounding == Rounding::kFloat32 || (rounding == Rounding::kFloat16 && format == Format::kF16) ||
                     (rounding == Rounding::kBfloat16 && format == Format::kBf16);
  return exact ? std::vector<float>(row.size())
               : rounding_errors(row, rounding, std::max<size_t>(has_offset(format) ? 256 : 1, scale_group(rounding)));
}

// The relative error of a tensor that a route may narrow between operators.
double narrowing_error(const Route& route) {
  return unit_error(shares_scale(route.activations) ? Rounding::kBfloat16 : route.activations);
}

// The matrix of a Linear and the errors of its weights, column after column, so that zero inputs can be skipped.
struct Columns {
  size_t rows = 0;
  std::vector<float> weights;
  std::vector<float> errors;

  Columns(const Linear& linear, Rounding rounding) {
    const size_t cols = linear.in.cols;
    for (const SharedWeight& segment : linear.segments) rows += segment->rows();
    weights.resize(rows * cols);
    errors.resize(rows * cols);
    size_t first = 0;
    for (const SharedWeight& segment : linear.segments) {
      const Matrix matrix = segment->load();
      parallel_for(matrix.rows, 64, [&](int64_t begin, int64_t end) {
        std::vector<float> decoded(cols);
        for (int64_t row = begin; row < end; ++row) {
          decode_row(matrix, row, decoded);
          const std::vector<float> row_errors = weight_errors(decoded, matrix.format, rounding);
          for (size_t col = 0; col < cols; ++col) {
            weights[col * rows + first + row] = decoded[col];
            errors[col * rows + first + row] = row_errors[col];
          }
        }
      });
      first += matrix.rows;
    }
  }
};

// The divisor under which W4A4 rounds the input for all of these segments, or 0 if there is no single one.
float shared_input_divisor(const Linear& op) {
  const auto divisor = [](const SharedWeight& weight) {
    const Header header = weight->load().header;
    return header.divides || header.input_scale == 0 ? header.input_scale : 1 / header.input_scale;
  };
  const float first = divisor(op.segments[0]);
  return std::ranges::count(op.segments, first, divisor) == std::ssize(op.segments) ? first : 0;
}

// W4A4's rule: bfloat16 inputs, an E4M3 scale for each run of 16, and the nearest E2M1 code, the even one in a tie.
void round_to_nvfp4(std::span<double> values, float divisor) {
  for (size_t first = 0; first < values.size(); first += Nvfp4::kGroup) {
    const std::span<double> run = values.subspan(first, Nvfp4::kGroup);
    float peak = 0;
    for (double& value : run) {
      value = Bfloat16::from(static_cast<float>(value)).value();
      peak = std::max(peak, std::abs(static_cast<float>(value)));
    }
    const float scale = E4m3::from(divisor * peak / 6).value();
    for (double& value : run) {
      const double target = scale == 0 ? 0 : std::abs(static_cast<float>(value) * divisor / scale);
      const auto distance = [&](int code) { return std::pair(std::abs(Nvfp4::kLevels[code] - target), code % 2); };
      const int code = std::ranges::min(std::array{0, 1, 2, 3, 4, 5, 6, 7}, {}, distance);
      value = std::copysign(Nvfp4::kLevels[code] * scale, value) / divisor;
    }
  }
}

// Returns the relative variance of the factor that all columns share.
double normalise(const Norm& norm, const Route& route, Uncertain& x) {
  const auto cols = static_cast<double>(x.values.size());
  double sum = cols * norm.epsilon;
  double variance = 0;
  for (size_t i = 0; i < x.values.size(); ++i) {
    sum += square(x.values[i]);
    variance += square(x.values[i]) * (x.variances[i] + square(narrowing_error(route) * x.values[i]));
  }
  for (size_t i = 0; i < x.values.size(); ++i) {
    const double factor = norm.weight[i] / std::sqrt(sum / cols);
    x.values[i] *= factor;
    x.variances[i] *= square(factor);
  }
  return variance / square(sum) + cols * square(kFloatError) / 4;
}

Uncertain multiply(const Columns& matrix, const Route& route, const Uncertain& x, double shared_variance) {
  const std::vector<double> errors =
      rounding_errors<double>(x.values, route.activations, scale_group(route.activations));
  const auto terms = std::ranges::count_if(x.values, [](double value) { return value != 0; });
  // Each addition rounds a partial sum, which is of the size of the root of all squared terms or of the result.
  const double summing = static_cast<double>(std::max<int64_t>(terms - 1, 0)) * square(kFloatError) / 4;
  Uncertain y(matrix.rows);
  for (size_t col = 0; col < x.values.size(); ++col) {
    const double value = x.values[col];
    int exponent = 0;
    const bool exact = terms == 1 && !shares_scale(route.activations) && std::abs(std::frexp(value, &exponent)) == 0.5;
    const double variance = x.variances[col] + (exact ? 0 : square(errors[col])) + summing * square(value);
    if (value == 0 && (terms == 1 || variance == 0)) continue;  // Every representation keeps a zero.
    const float* weights = &matrix.weights[col * matrix.rows];
    const float* weight_error = &matrix.errors[col * matrix.rows];
    double* sums = y.values.data();
    double* variances = y.variances.data();
#pragma omp simd
    for (size_t row = 0; row < matrix.rows; ++row) {
      sums[row] += weights[row] * value;
      variances[row] += square(weights[row]) * variance + square(weight_error[row] * value);
    }
  }
  for (size_t row = 0; row < matrix.rows; ++row)
    y.variances[row] += (summing + shared_variance) * square(y.values[row]);
  return y;
}

void add_to(Uncertain& sum, size_t index, double value, double variance) {
  sum.variances[index] += variance + square(kFloatError * (std::abs(sum.values[index]) + std::abs(value)));
  sum.values[index] += value;
}

Uncertain swiglu(const Uncertain& y) {
  const size_t cols = y.values.size() / 2;
  Uncertain out(cols);
  for (size_t i = 0; i < cols; ++i) {
    const double gate = y.values[i];
    const double up = y.values[cols + i];
    const double sigmoid = 1 / (1 + std::exp(-gate));
    // The curvature of silu is at most 1/2, which covers the places where its slope vanishes.
    const double slope = std::abs(sigmoid * (1 + gate * (1 - sigmoid))) + std::sqrt(y.variances[i]);
    const double silu_variance = square(slope) * y.variances[i] + square(4 * kFloatError * gate * sigmoid);
    out.values[i] = gate * sigmoid * up;
    out.variances[i] =
        silu_variance * (square(up) + y.variances[cols + i]) + square(gate * sigmoid) * y.variances[cols + i];
  }
  return out;
}

class Float64Oracle final : public Oracle {
 public:
  explicit Float64Oracle(const Case& test) : test_(test) {}

  void advance(const Step& /*step*/, const Pass& pass, std::span<const Call> calls) override {
    roundings_.clear();
    for (const Call& call : calls) {
      roundings_.emplace_back(call.route->weights, call.route->activations);
      const Op& op = test_.program.ops[call.op];
      if (const auto* linear = std::get_if<Linear>(&op)) {
        matrices_.try_emplace({call.op, call.route->weights}, *linear, call.route->weights);
      } else if (const auto* embed = std::get_if<Embed>(&op); embed && !table_.data) {
        table_ = embed->table->load();
      }
    }
    std::vector<std::pair<const Row*, std::vector<Expected>*>> missing;
    for (const Row& row : pass.rows) {
      const auto [entry, added] = known_.try_emplace({row.sample, row.token, roundings_});
      if (added) missing.emplace_back(&row, &entry->second);
    }
    parallel_for(std::ssize(missing), 1,
                 [&](int64_t index, int64_t) { *missing[index].second = evaluate(*missing[index].first, calls); });
  }

  const Expected* expected(const Pass& pass, const Snapshot& snapshot, int row) override {
    const Row& source = pass.rows[pass.row_index(snapshot, row)];
    return &known_.at({source.sample, source.token, roundings_})[snapshot.tensor.id];
  }

 private:
  using Roundings = std::vector<std::pair<Rounding, Rounding>>;
  using Tensors = std::vector<Uncertain>;

  void embed(const Embed& op, const Route& route, int32_t token, Tensors& tensors) const {
    std::vector<float> row(op.out.cols);
    decode_row(table_, token, row);
    std::ranges::copy(row, tensors[op.out.id].values.begin());
    std::ranges::transform(weight_errors(row, table_.format, route.weights), tensors[op.out.id].variances.begin(),
                           square);
  }

  void linear(const Linear& op, const Call& call, Tensors& tensors) const {
    Uncertain x = tensors[op.in.id];
    const double shared_variance = op.norm ? normalise(*op.norm, *call.route, x) : 0;
    // An input that is known to the bit can be rounded exactly as W4A4 must round it.
    Route route = *call.route;
    if (route.activations == Rounding::kFloat4 && !op.norm && shared_input_divisor(op) != 0) {
      round_to_nvfp4(x.values, shared_input_divisor(op));
      route.activations = Rounding::kFloat32;
    }
    Uncertain y = multiply(matrices_.at({call.op, route.weights}), route, x, shared_variance);
    for (size_t i = 0; i < op.bias.size(); ++i) add_to(y, i, op.bias[i], 0);
    Uncertain& out = tensors[op.out.id];
    if (op.epilogue == Linear::Epilogue::kAdd) {
      for (int i = 0; i < op.out.cols; ++i) add_to(out, i, y.values[i], y.variances[i]);
    } else {
      out = op.epilogue == Linear::Epilogue::kSwiGlu ? swiglu(y) : std::move(y);
    }
    if (test_.program.tensors[op.out.id].visible) return;
    for (int i = 0; i < op.out.cols; ++i) out.variances[i] += square(narrowing_error(*call.route) * out.values[i]);
  }

  static void copy(const Uncertain& in, const Route& route, int first_col, Uncertain& out) {
    const double error = route.activations == Rounding::kFloat32 ? 0 : narrowing_error(route);
    for (size_t i = 0; i < in.values.size(); ++i) {
      out.values[first_col + i] = in.values[i];
      out.variances[first_col + i] = in.variances[i] + square(error * in.values[i]);
    }
  }

  std::vector<Expected> evaluate(const Row& row, std::span<const Call> calls) const {
    Tensors tensors;
    for (const Program::TensorInfo& tensor : test_.program.tensors) tensors.emplace_back(tensor.cols);
    for (const Input& input : test_.inputs) {
      std::vector<float> values(input.tensor.cols);
      input.fill(row.sample, values);
      std::ranges::copy(values, tensors[input.tensor.id].values.begin());
    }
    std::vector<Expected> results(tensors.size());
    for (const Call& call : calls) {
      const Op& op = test_.program.ops[call.op];
      if (const auto* typed = std::get_if<Embed>(&op)) embed(*typed, *call.route, row.token, tensors);
      if (const auto* typed = std::get_if<Linear>(&op)) linear(*typed, call, tensors);
      if (const auto* typed = std::get_if<Tap>(&op)) {
        copy(tensors[typed->in.id], *call.route, typed->first_col, tensors[typed->out.id]);
      }
      if (const auto* typed = std::get_if<Select>(&op)) {
        copy(tensors[typed->in.id], *call.route, 0, tensors[typed->out.id]);
      }
      const std::optional<Tensor> out = output_of(op);
      if (!out || !test_.program.tensors[out->id].visible) continue;
      Expected& result = results[out->id] = {tensors[out->id].values, tensors[out->id].variances};
      // A turned weight is itself a sum of many rounded terms.
      const bool single = test_.judge == Judge::kOneHot && call.route->weights != Rounding::kInt8Rows;
      const double deviations = single ? kOneHotDeviations : kDenseDeviations;
      for (double& bound : result.bounds) bound = deviations * std::sqrt(bound);
    }
    return results;
  }

  const Case& test_;
  Matrix table_;
  std::map<std::pair<int, Rounding>, Columns> matrices_;                        // By operator.
  Roundings roundings_;                                                         // Of the current step.
  std::map<std::tuple<int, int32_t, Roundings>, std::vector<Expected>> known_;  // By sample and token.
};

}  // namespace

std::unique_ptr<Oracle> make_float64_oracle(const Case& test) { return std::make_unique<Float64Oracle>(test); }

}  // namespace nibble::selftest
