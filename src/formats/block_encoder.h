// Turns weights into the blocks of one format with the least plain squared error. A tile is sixteen consecutive groups.
#pragma once

#include <limits>
#include <span>

#include "formats/tile_encoder.h"

namespace nibble {

template <typename F>
class BlockEncoder : TileEncoder<F> {
  using Base = TileEncoder<F>;
  using Base::kGroups, Base::tile_;

 public:
  using Block = typename F::Block;

  explicit BlockEncoder(const Header& header) : Base(header), header_(header) {}

  // Returns the squared error, in units of the header's scale.
  double encode(std::span<const float> weights, Block* blocks) {
    double error = 0;
    for (size_t first = 0; first < weights.size(); first += kTileWeights) {
      const auto part = weights.subspan(first, std::min(kTileWeights, weights.size() - first));
      Blocks encoded{};
      fill_tile(part);
      error += choose_blocks(encoded);
      this->write_codes(places_in(encoded));
      std::copy_n(encoded.begin(), part.size() / F::kWeights, blocks + first / F::kWeights);
    }
    return error;
  }

 private:
  static constexpr int kBlocks = kLanes / kGroups;
  static constexpr size_t kTileWeights = kLanes * F::kGroup;
  using Blocks = std::array<Block, kBlocks>;

  static auto places_in(Blocks& blocks) {
    typename Base::Places places;
    for (int lane = 0; lane < kLanes; ++lane) places[lane] = {&blocks[lane / kGroups], lane % kGroups};
    return places;
  }

  void fill_tile(std::span<const float> weights) {
    if (weights.size() < kTileWeights) tile_.weights = {};
    const float inverse = 1 / header_.scale;
    for (size_t lane = 0; lane < weights.size() / F::kGroup; ++lane) {
      for (int i = 0; i < F::kGroup; ++i) tile_.weights[i][lane] = weights[lane * F::kGroup + i] * inverse;
    }
    if constexpr (CodebookFormat<F>) match_codebook(this->levels_, tile_);
  }

  // The best scales under each of a few block scales, and of those the best for each block. Returns the squared error.
  float choose_blocks(Blocks& blocks) const {
    const Guess guess = this->first_guess();
    std::array<typename Base::Needs, kBlocks> needs;
    for (int lane = 0; lane < kLanes; ++lane) this->include(guess, lane, needs[lane / kGroups]);
    std::array<float, kBlocks> least;
    least.fill(std::numeric_limits<float>::infinity());
    for (int attempt = 0; attempt < this->tuning_.block_scales; ++attempt) {
      Blocks candidates{};
      for (int i = 0; i < kBlocks; ++i) this->set_block_scales(needs[i], attempt, candidates[i]);
      const Lanes errors = this->choose_scales(guess, places_in(candidates));
      for (int i = 0; i < kBlocks; ++i) {
        const float error = std::accumulate(&errors[i * kGroups], &errors[i * kGroups] + kGroups, 0.0F);
        if (error >= least[i]) continue;
        least[i] = error;
        blocks[i] = candidates[i];
      }
    }
    return std::accumulate(least.begin(), least.end(), 0.0F);
  }

  Header header_;
};

}  // namespace nibble
