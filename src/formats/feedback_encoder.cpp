#include "formats/feedback_encoder.h"

#include <cstring>

#include "formats/tile_encoder.h"

namespace nibble {
namespace {

template <typename F>
class StripEncoder : TileEncoder<F> {
  using Base = TileEncoder<F>;
  using Base::kGroups, Base::tile_, Base::tuning_;

 public:
  explicit StripEncoder(const Header& header) : Base(header) {}

  double operator()(const Strip& strip) {
    double cost = 0;
    for (int first = 0; first < std::ssize(strip.weights); first += F::kWeights) cost += encode_blocks(strip, first);
    return cost;
  }

 private:
  using Block = typename F::Block;
  using Needs = std::array<typename Base::Needs, kLanes>;

  // A block of each row.
  struct Candidate {
    std::array<Block, kLanes> blocks{};
    Lanes costs{};
  };

  // Encodes the blocks under each of a few block scales, and keeps the best for each row.
  double encode_blocks(const Strip& strip, int first) {
    const Needs needs = guess_needs(strip, first);
    const std::span<Lanes> errors = strip.errors.subspan(first, F::kWeights);
    Candidate best = attempt(strip, first, needs, 0);
    for (int index = 1; index < tuning_.block_scales; ++index) {
      std::array<Lanes, F::kWeights> best_errors;
      std::ranges::copy(errors, best_errors.begin());
      const Candidate other = attempt(strip, first, needs, index);
      for (int i = 0; i < F::kWeights; ++i) {
        for (int lane = 0; lane < kLanes; ++lane) {
          const float old_error = best_errors[i][lane];
          const float new_error = errors[i][lane];
          errors[i][lane] = other.costs[lane] < best.costs[lane] ? new_error : old_error;
        }
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        if (other.costs[lane] >= best.costs[lane]) continue;
        best.costs[lane] = other.costs[lane];
        best.blocks[lane] = other.blocks[lane];
      }
    }
    for (size_t lane = 0; lane < strip.rows.size(); ++lane) {
      std::memcpy(strip.rows[lane] + first / F::kWeights * sizeof(Block), &best.blocks[lane], sizeof(Block));
    }
    return std::accumulate(best.costs.begin(), best.costs.end(), 0.0);
  }

  // The block's own errors are not known yet, and move its weights little.
  Needs guess_needs(const Strip& strip, int first) {
    Needs needs;
    for (int start = first; HasFactors<F> && start < first + F::kWeights; start += F::kGroup) {
      aim_tile(&strip.weights[start], &strip.carried[start], nullptr, strip.metric.from(start), 0, tile_);
      const Guess guess = this->first_guess();
      for (int lane = 0; lane < kLanes; ++lane) this->include(guess, lane, needs[lane]);
    }
    return needs;
  }

  // Leaves its errors in the strip.
  Candidate attempt(const Strip& strip, int first, const Needs& needs, int index) {
    Candidate candidate;
    for (int lane = 0; lane < kLanes; ++lane) this->set_block_scales(needs[lane], index, candidate.blocks[lane]);
    for (int group = 0; group < kGroups; ++group) {
      const int start = first + group * F::kGroup;
      aim_tile(strip.weights.data(), strip.carried.data(), strip.errors.data(), strip.metric, start, tile_);
      tile_.metric = strip.metric.from(start);
      // A codebook's vectors take feedback from earlier groups only.
      if constexpr (CodebookFormat<F>) match_codebook(this->levels_, tile_);
      typename Base::Places places;
      for (int lane = 0; lane < kLanes; ++lane) places[lane] = {&candidate.blocks[lane], group};
      const Lanes costs = this->choose_scales(this->first_guess(), places);
      const auto [scales, offsets, ranks] = this->write_codes(places);
      for (int lane = 0; lane < kLanes; ++lane) candidate.costs[lane] += costs[lane];
      for (int i = 0; i < F::kGroup; ++i) {
        for (int lane = 0; lane < kLanes; ++lane) {
          const float value = CodebookFormat<F> ? F::decode(candidate.blocks[lane], group * F::kGroup + i, {})
                                                : this->levels_.values[ranks[i][lane]] * scales[lane] - offsets[lane];
          strip.errors[start + i][lane] = strip.weights[start + i][lane] - value;
        }
      }
    }
    return candidate;
  }
};

}  // namespace

FeedbackEncoder make_feedback_encoder(Format format, const Header& header) {
  return visit_format(format, [&]<typename F>() -> FeedbackEncoder {
    if constexpr (!FloatFormat<F> && kEncodable<F>) {
      return StripEncoder<F>(header);
    } else {
      return {};
    }
  });
}

}  // namespace nibble
