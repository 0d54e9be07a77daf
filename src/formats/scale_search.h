// The search that every encoder shares: try the storable scales near a first guess, round a group's weights under
// each, and keep the scale with the least squared error. That error is jagged in the scale, so trying beats solving.
// Sixteen groups go through at once, one in each vector lane, so that no sum crosses lanes.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace nibble {

constexpr int kLanes = 16;
constexpr int kMaxGroup = 32;
constexpr int kVectorWeights = 8;  // In the codebooks that can be encoded.
using Lanes = std::array<float, kLanes>;

// What the errors e of consecutive weights in a row cost: Σ_j importance[j] · (e_j + Σ_{k < j} feedback(j)[k] · e_k)².
// Rounding weight j towards the value that zeroes its bracket lets it make up for those before it.
struct ErrorMetric {
  const float* importance = nullptr;
  const float* triangle = nullptr;
  int64_t stride = 0;

  explicit operator bool() const { return importance != nullptr; }
  const float* feedback(int64_t j) const { return triangle + j * stride; }
  // That of the weights from `first` on.
  ErrorMetric from(int64_t first) const { return {importance + first, feedback(first) + first, stride}; }
};

struct Tile {
  int group = 0;       // Weights in a group.
  ErrorMetric metric;  // Empty for plain squared error. Of a codebook's, only the importance counts.
  alignas(64) std::array<Lanes, kMaxGroup> weights{};
  // For each vector of the group and each row of a codebook: their dot product under the best signs, and half the row's
  // squared length. Both are weighted by importance.
  std::vector<Lanes> matches;
  std::vector<float> half_norms;
};

// What a weight, divided by its scale, is rounded to.
struct Levels {
  enum class Kind { kIntegers, kTable, kSymmetricTable, kCodebook };

  Kind kind = Kind::kCodebook;
  // Ascending, and 16 in a table that is not symmetric. A codebook has the first magnitudes of all its rows, then the
  // second, and so on.
  std::vector<float> values;
  bool even_signs = false;  // As the codebook's format has it.

  int codebook_rows() const { return static_cast<int>(values.size()) / kVectorWeights; }
};

// The factors that a format can store: the numbers from `least` to `most` that have `mantissa_bits` after the leading
// one and are `origin` plus multiples of `spacing`. The defaults describe integers.
struct Storable {
  float least = 0;
  float most = 0;
  int mantissa_bits = 22;
  float spacing = 1;
  float origin = 0;
};

// Which factors to try: the guess, and `reach` on either side of it, each a fraction `step` of the guess from the last
// but no closer than can be stored.
struct Window {
  int reach = 0;
  float step = 0;
  bool both_signs = false;
  int offset_reach =
      0;  // If positive, each is tried with the offset factor that centres the group, and its neighbours.
};

// A group's scale is its factor times `unit`, and its offset is its offset factor times `offset_unit`.
struct Guess {
  Lanes scale{};
  Lanes middle{};  // Halfway between the least and the greatest weight.
  Lanes unit{};
  Lanes offset_unit{};
};

struct Fit {
  Lanes factor{};
  Lanes offset_factor{};
  Lanes error{};
};

// Fills `tile.weights` with the values that best make up for the `errors` of the weights before `first`. The lanes are
// rows. `carried` holds what still earlier errors add to each bracket of the metric.
void aim_tile(const Lanes* weights, const Lanes* carried, const Lanes* errors, const ErrorMetric& metric, int first,
              Tile& tile);

// Fills `tile.matches` and `tile.half_norms`.
void match_codebook(const Levels& codebook, Tile& tile);

Fit search_scales(const Tile& tile, const Levels& levels, const Storable& storable, const Window& window,
                  const Guess& guess);

// For each weight, the position in `levels.values` of the level that it takes. For each vector, the nearest codebook
// row.
using Ranks = std::array<std::array<int32_t, kLanes>, kMaxGroup>;
Ranks round_tile(const Tile& tile, const Levels& levels, const Lanes& scale, const Lanes& offset);

}  // namespace nibble
