// Seeded weights, inputs and operators, from which cases and benchmarks are put together.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "selftest/case.h"

namespace nibble::selftest {

// Bell-shaped values with deviation 1, none beyond 3.5.
void fill_noise(uint64_t seed, std::span<float> values);
std::vector<float> noise(uint64_t seed, int count, float mean, float deviation);
Input noise_input(Tensor tensor, float deviation = 1);

struct Segment {
  Format format = Format::kF32;
  int rows = 0;
  uint8_t grid = 3;
  float gain = 1;             // Of the product with an input whose root mean square is 1.
  bool other_scales = false;  // NVFP4 with a divisor, or FP8 with a scale for each row.
  float input_scale = 0;      // NVFP4's, as a multiplier.
  void (*edit)(uint8_t* first_row, int64_t row_bytes) = nullptr;  // Plants what chance would not.
};

SharedWeight random_weight(const Segment& segment, int cols, uint64_t seed);
Norm random_norm(int cols, float mean = 1);

// Appends a Linear whose weights are seeded by its place in the program, and returns it for further settings. Its
// output is `out`, or a new tensor that is visible if `visible` is.
Linear& add_linear(Program& program, Tensor in, const std::vector<Segment>& segments,
                   Linear::Epilogue epilogue = Linear::Epilogue::kStore, bool visible = true,
                   std::optional<Tensor> out = std::nullopt);

struct AttentionShape {
  int kv_heads = 1;
  int group = 1;  // Query heads for each of them.
  int head_size = 64;
  int rotated = 64;  // Dimensions.
  bool adjacent = false;
  bool gated = false;
  bool normed = false;

  int in_cols() const { return kv_heads * head_size * (group * (gated ? 2 : 1) + 2); }
};

struct DeltaNetShape {
  int key_heads = 1;
  int value_heads = 3;
  int head_size = 128;

  int key_cols() const { return key_heads * head_size; }
  int value_cols() const { return value_heads * head_size; }
  int in_cols() const { return 2 * (key_cols() + value_cols() + value_heads); }
};

// Each appends its operator and returns the output.
Tensor add_attention(Program& program, Tensor in, const AttentionShape& shape, bool visible = true);
Tensor add_deltanet(Program& program, Tensor in, const DeltaNetShape& shape, bool visible = true);

}  // namespace nibble::selftest
