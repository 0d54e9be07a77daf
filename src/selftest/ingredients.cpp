#include "selftest/ingredients.h"

#include <cmath>
#include <future>

#include "core/random.h"
#include "formats/random.h"

namespace nibble::selftest {

void fill_noise(uint64_t seed, std::span<float> values) {
  constexpr float kDeviation = 37837.2F;  // Of the sum of four uniform 16-bit fields.
  for (size_t i = 0; i < values.size(); ++i) {
    const uint64_t word = random_bits(seed, i);
    const uint64_t sum = (word & 0xffff) + (word >> 16 & 0xffff) + (word >> 32 & 0xffff) + (word >> 48);
    values[i] = (static_cast<float>(sum) - 131070.5F) / kDeviation;
  }
}

std::vector<float> noise(uint64_t seed, int count, float mean, float deviation) {
  std::vector<float> values(count);
  fill_noise(seed, values);
  for (float& value : values) value = mean + deviation * value;
  return values;
}

Input noise_input(Tensor tensor, float deviation) {
  return {tensor, [=](int sample, std::span<float> row) {
            fill_noise(random_bits(tensor.id, sample), row);
            for (float& value : row) value *= deviation;
          }};
}

SharedWeight random_weight(const Segment& segment, int cols, uint64_t seed) {
  const auto generate = [=] {
    const float rms = segment.gain / std::sqrt(static_cast<float>(cols));
    Matrix matrix = random_matrix(segment.format, segment.rows, cols, rms, seed, segment.grid);
    if (segment.edit) {
      std::vector<uint8_t> bytes(matrix.row(0), matrix.row(matrix.rows));
      segment.edit(bytes.data(), matrix.row_bytes());
      matrix.data = share(std::move(bytes));
    }
    matrix.header.input_scale = segment.input_scale;
    if (segment.other_scales && segment.format == Format::kNvfp4) {
      const float input_divisor = segment.input_scale == 0 ? 0 : 1 / segment.input_scale;
      matrix.header = {.scale = 1 / matrix.header.scale, .input_scale = input_divisor, .divides = true};
    }
    if (segment.other_scales && segment.format == Format::kFp8) matrix.row_scales = noise(seed, segment.rows, 1, 0.2F);
    return matrix;
  };
  // Generated when first needed, and only once: a back end may read the header each time it picks a route.
  const auto load = [matrix = std::async(std::launch::deferred, generate).share()] { return matrix.get(); };
  return std::make_shared<const Weight>(Weight{"random", segment.format, {segment.rows, cols}, load});
}

Norm random_norm(int cols, float mean) {
  return {noise(random_bits(cols, std::bit_cast<uint32_t>(mean)), cols, mean, mean / 5), 1e-5F};
}

Linear& add_linear(Program& program, Tensor in, const std::vector<Segment>& segments, Linear::Epilogue epilogue,
                   bool visible, std::optional<Tensor> out) {
  Linear linear{.in = in, .epilogue = epilogue};
  int rows = 0;
  for (const Segment& segment : segments) {
    linear.segments.push_back(random_weight(segment, in.cols, random_bits(program.ops.size(), rows)));
    rows += segment.rows;
  }
  linear.out = out ? *out : program.tensor(epilogue == Linear::Epilogue::kSwiGlu ? rows / 2 : rows, visible);
  return std::get<Linear>(program.ops.emplace_back(std::move(linear)));
}

Tensor add_attention(Program& program, Tensor in, const AttentionShape& shape, bool visible) {
  const int heads = shape.kv_heads * shape.group;
  const Tensor out = program.tensor(heads * shape.head_size, visible);
  Attention attention{
      .in = in, .heads = heads, .kv_heads = shape.kv_heads, .head_size = shape.head_size, .gated = shape.gated};
  if (shape.normed) {
    attention.query_norm = random_norm(shape.head_size, 1.5F);
    attention.key_norm = random_norm(shape.head_size, 1.2F);
  }
  attention.rope = {.adjacent = shape.adjacent, .magnitude = shape.adjacent ? 1.1F : 1};
  for (int i = 0; i < shape.rotated; i += 2) {
    attention.rope.frequencies.push_back(static_cast<float>(std::pow(1e4, -1.0 * i / shape.rotated)));
  }
  attention.out = out;
  program.ops.emplace_back(std::move(attention));
  return out;
}

Tensor add_deltanet(Program& program, Tensor in, const DeltaNetShape& shape, bool visible) {
  const Tensor out = program.tensor(shape.value_cols(), visible);
  DeltaNet net{.in = in,
               .key_heads = shape.key_heads,
               .value_heads = shape.value_heads,
               .key_size = shape.head_size,
               .value_size = shape.head_size,
               .convolution = noise(1, (2 * shape.key_cols() + shape.value_cols()) * DeltaNet::kTaps, 0, 0.5F),
               .step_bias = noise(2, shape.value_heads, 0, 0.5F),
               .norm = random_norm(shape.head_size),
               .out = out};
  // With similar taps, similar queries and keys stay similar. Otherwise k · q may be near 0 at the first position,
  // and the norm would then amplify rounding errors without limit.
  const int key_taps = shape.key_cols() * DeltaNet::kTaps;
  for (int i = 0; i < key_taps; ++i) net.convolution[i] = 0.3F * net.convolution[i] + net.convolution[key_taps + i];
  // Memories from a thousand positions down to less than one.
  constexpr float kRates[] = {0.001F, 0.05F, 0.4F, 0.01F, 6};
  for (int head = 0; head < shape.value_heads; ++head) net.decay.push_back(-kRates[head % std::size(kRates)]);
  program.ops.emplace_back(std::move(net));
  return out;
}

}  // namespace nibble::selftest
