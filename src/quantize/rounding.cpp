// Rows do not affect one another, so a thread takes a panel of them from the first column to the last. Most of the
// arithmetic is one matrix product for each 256 columns, which carries all earlier errors forward.
#include "quantize/rounding.h"

#include <algorithm>
#include <numeric>

#include "core/parallel.h"
#include "formats/encode.h"
#include "formats/feedback_encoder.h"
#include "quantize/products.h"

namespace nibble {
namespace {

constexpr int kStripCols = 256;  // A whole number of blocks in every format.
constexpr int kStrips = kPanel / kLanes;

struct alignas(64) PanelColumn {
  std::array<Lanes, kStrips> strips;
};

struct Aim {
  const Matrix& source;
  const ErrorMetric& metric;
  std::span<const float> shifts;
};

// Encodes some `rows` of the source, at most a panel, into consecutive rows from `out` on. Returns the cost.
double encode_panel(const Aim& aim, std::span<const int64_t> rows, Format format, const Header& header, uint8_t* out) {
  const auto& [source, metric, shifts] = aim;
  const int cols = static_cast<int>(source.cols);
  std::vector<PanelColumn> panel(cols);  // The weights, each of which gives way to its error.
  std::vector<float> decoded(cols);
  for (size_t row = 0; row < rows.size(); ++row) {
    decode_row(source, rows[row], decoded);
    for (int col = 0; col < cols; ++col) panel[col].strips[row / kLanes][row % kLanes] = decoded[col] / header.scale;
  }

  const FeedbackEncoder encoder = make_feedback_encoder(format, header);
  double cost = 0;
  for (int first = 0; first < cols; first += kStripCols) {
    const size_t count = std::min(kStripCols, cols - first);
    std::vector<PanelColumn> sums(count);
    for (size_t row = 0; !shifts.empty() && row < rows.size(); ++row) {
      const float* shift = &shifts[rows[row] * cols + first];
      for (PanelColumn& sum : sums) sum.strips[row / kLanes][row % kLanes] = *shift++ / header.scale;
    }
    add_product({reinterpret_cast<float*>(sums.data()), kPanel}, {metric.feedback(first), metric.stride},
                {reinterpret_cast<const float*>(panel.data()), kPanel}, static_cast<int>(count), first);
    for (size_t strip = 0; strip * kLanes < rows.size(); ++strip) {
      alignas(64) std::array<Lanes, kStripCols> weights, carried, errors;
      for (size_t col = 0; col < count; ++col) {
        weights[col] = panel[first + col].strips[strip];
        carried[col] = sums[col].strips[strip];
      }
      std::vector<uint8_t*> blocks;
      for (size_t row = strip * kLanes; row < std::min((strip + 1) * kLanes, rows.size()); ++row) {
        blocks.push_back(out + info(format).bytes(static_cast<int64_t>(row) * cols + first));
      }
      cost += encoder({std::span(weights).first(count), carried, metric.from(first), errors, blocks});
      for (size_t col = 0; col < count; ++col) panel[first + col].strips[strip] = errors[col];
    }
  }
  return cost;
}

// Tries the grids near the one that has the least plain error, on a panel of rows from all over the matrix.
uint8_t choose_grid(const Aim& aim, Format format, const Header& plain) {
  const Matrix& source = aim.source;
  constexpr int kReach = 1;
  std::vector<int64_t> rows(std::min<int64_t>(kPanel, source.rows));
  for (int64_t i = 0; i < std::ssize(rows); ++i) rows[i] = i * source.rows / std::ssize(rows);
  const int first = std::max(plain.grid - kReach, 0);
  std::vector<double> costs(std::min(plain.grid + kReach + 1, usable_grids(format)) - first);
  parallel_for(std::ssize(costs), 1, [&](int64_t index, int64_t /*end*/) {
    std::vector<uint8_t> blocks(rows.size() * info(format).bytes(source.cols));
    const Header header{.scale = plain.scale, .grid = static_cast<uint8_t>(first + index)};
    costs[index] = encode_panel(aim, rows, format, header, blocks.data());
  });
  return first + (std::ranges::min_element(costs) - costs.begin());
}

}  // namespace

Matrix encode(const Matrix& source, Format format, const ErrorMetric& metric, std::span<const float> shifts) {
  if (!make_feedback_encoder(format, {})) return encode(source, format);
  const Aim aim{source, metric, shifts};
  Matrix result{.format = format, .rows = source.rows, .cols = source.cols, .header = choose_header(source, format)};
  if (has_grid(format)) result.header.grid = choose_grid(aim, format, result.header);
  uint8_t* const out = allocate(result);
  parallel_for(source.rows, kPanel, [&](int64_t begin, int64_t end) {
    std::vector<int64_t> rows(end - begin);
    std::iota(rows.begin(), rows.end(), begin);
    encode_panel(aim, rows, format, result.header, out + begin * result.row_bytes());
  });
  return result;
}

}  // namespace nibble
