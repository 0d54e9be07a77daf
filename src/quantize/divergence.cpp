#include "quantize/divergence.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/parallel.h"
#include "quantize/products.h"

namespace nibble {
namespace {

using Logits = std::array<float, kPanel>;

struct Head {
  Matrix matrix;
  std::vector<float> norm;
  float epsilon;

  // Writes a row of the stream as the head sees it, with its values `stride` apart.
  void normalise(const float* row, float* out, int stride) const {
    const double squares = std::inner_product(row, row + norm.size(), row, 0.0);
    const auto scale = static_cast<float>(1 / std::sqrt(squares / static_cast<double>(norm.size()) + epsilon));
    for (size_t col = 0; col < norm.size(); ++col) out[col * stride] = row[col] * scale * norm[col];
  }
};

// For each token of the vocabulary, its logits after at most a panel of rows.
std::vector<Logits> all_logits(const Head& head, std::span<const float> stream) {
  const int64_t cols = head.matrix.cols;
  std::vector<float> inputs(cols * kPanel);
  for (int64_t row = 0; row < std::ssize(stream) / cols; ++row)
    head.normalise(&stream[row * cols], &inputs[row], kPanel);
  std::vector<Logits> logits(round_up(head.matrix.rows, kPanel));
  parallel_for(head.matrix.rows, kPanel, [&](int64_t begin, int64_t end) {
    std::vector<float> weights(kPanel * cols);
    for (int64_t token = begin; token < end; ++token) {
      decode_row(head.matrix, token, std::span(weights).subspan((token - begin) * cols));
    }
    add_product({logits[begin].data(), kPanel}, {weights.data(), cols}, {inputs.data(), kPanel}, kPanel, cols);
  });
  logits.resize(head.matrix.rows);
  return logits;
}

// The head's rows for the tokens that are likeliest in a lane of the logits, as columns.
std::vector<float> likeliest_weights(const Head& head, std::span<const Logits> logits, int64_t lane, int count) {
  std::vector<int> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::partial_sort(tokens, tokens.begin() + count, std::greater(),
                            [&](int token) { return logits[token][lane]; });
  std::vector<float> weights(head.matrix.cols);
  std::vector<float> columns(head.matrix.cols * kPanel);
  for (int rank = 0; rank < count; ++rank) {
    decode_row(head.matrix, tokens[rank], weights);
    for (size_t col = 0; col < weights.size(); ++col) columns[col * kPanel + rank] = weights[col];
  }
  return columns;
}

double log_sum_exp(std::span<const float> logits) {
  const double most = std::ranges::max(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - most);
  return most + std::log(sum);
}

double divergence(std::span<const float> truth, std::span<const float> other) {
  const double truth_total = log_sum_exp(truth);
  double sum = log_sum_exp(other) - truth_total;
  for (size_t i = 0; i < truth.size(); ++i) sum += std::exp(truth[i] - truth_total) * (double{truth[i]} - other[i]);
  return sum;
}

}  // namespace

std::vector<double> stream_divergences(const Calibration& calibration, std::span<const float> streams, int rows) {
  const Checkpoint& source = calibration.source;
  const Head head{source.find(head_name(calibration.config))->load(), decode(source.find("output_norm.weight")->load()),
                  calibration.config.epsilon};
  const int64_t cols = head.matrix.cols;
  const int versions = static_cast<int>(streams.size() / (rows * cols));
  const size_t count = std::min<int64_t>(kPanel, head.matrix.rows);
  std::vector by_row(versions, std::vector<double>(rows));
  for (int first = 0; first < rows; first += kPanel) {
    const int lanes = std::min(kPanel, rows - first);
    const std::vector<Logits> logits = all_logits(head, streams.subspan(first * cols, lanes * cols));
    parallel_for(lanes, 1, [&](int64_t lane, int64_t /*end*/) {
      std::vector<Logits> scores(round_up(versions, kPanel));
      std::vector<float> inputs(scores.size() * cols);
      for (int64_t version = 0; version < versions; ++version) {
        head.normalise(&streams[(version * rows + first + lane) * cols], &inputs[version * cols], 1);
      }
      add_product({scores[0].data(), kPanel}, {inputs.data(), cols},
                  {likeliest_weights(head, logits, lane, count).data(), kPanel}, std::ssize(scores), cols);
      for (int version = 0; version < versions; ++version) {
        by_row[version][first + lane] = divergence({scores[0].data(), count}, {scores[version].data(), count});
      }
    });
  }
  std::vector<double> means(versions);
  std::ranges::transform(by_row, means.begin(),
                         [&](const auto& each) { return std::reduce(each.begin(), each.end()) / rows; });
  return means;
}

}  // namespace nibble
