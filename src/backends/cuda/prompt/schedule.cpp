#include <algorithm>
#include <limits>

#include "backends/cuda/prompt/product.h"

namespace nibble::cuda {
namespace {

constexpr int kFewestStages = 3;
constexpr int kMostParts = 10;

// In units of the time that one chunk adds to a step, as measured for int8 on an H100.
constexpr double kDecodeCost = 2.2;
constexpr double kLoadCost = 0.5;  // In its place, for expanded weights.
constexpr double kFinishCost = 6;  // For each chunk.
constexpr double kJoinCost = 18;
constexpr double kPartCost = 0.05;  // For each chunk of each part of any item.

Schedule lay_out_stages(const Product& product, int tile_chunks, const Card& card) {
  Schedule schedule{.token_tiles = ceil_div(product.operand.chunks, tile_chunks), .tile_chunks = tile_chunks};
  for (int index = 0; index < product.segment_count; ++index) {
    schedule.strip_bytes = std::max(schedule.strip_bytes, kStripTiles * product.segments[index].matrix.tile_bytes);
  }
  const Arithmetic arithmetic = product.operand.arithmetic;
  schedule.multipliers_offset = tile_chunks * chunk_bytes(arithmetic);
  schedule.weights_offset =
      schedule.multipliers_offset + (arithmetic == Arithmetic::kInt8 ? tile_chunks * kChunkTokens * 4 : 0);
  schedule.stage_bytes = round_up(schedule.weights_offset + kBlockStrips * schedule.strip_bytes, 1024);
  const int other_bytes =
      product.tables * kTableBytes + kBarrierBytes + (product.epilogue == Linear::Epilogue::kSwiGlu ? kGateBytes : 0);
  schedule.stages = std::min(kMaxStages, (card.shared_bytes - other_bytes) / schedule.stage_bytes);
  schedule.shared_bytes = schedule.stages * schedule.stage_bytes + other_bytes;
  return schedule;
}

}  // namespace

// Wide tiles decode each weight less often; narrow tiles and parts fill the last round better. Only integer sums are
// cut into parts, since the bits of others would then depend on the width.
Schedule plan_schedule(const Product& product, const Card& card) {
  const Operand& operand = product.operand;
  const int clusters = card.multiprocessors / kClusterBlocks;
  const int most_parts = operand.arithmetic == Arithmetic::kInt8 ? std::min(kMostParts, operand.groups()) : 1;
  Schedule best{};
  double least = std::numeric_limits<double>::infinity();
  for (int tile_chunks = 1; tile_chunks <= std::min(max_tile_chunks(operand.arithmetic), operand.chunks);
       ++tile_chunks) {
    Schedule schedule = lay_out_stages(product, tile_chunks, card);
    if (tile_chunks > 1 && schedule.stages < kFewestStages) break;
    const int items = ceil_div(product.strips, kPanelStrips) * schedule.token_tiles;
    const int rounds = items / clusters, last = items % clusters;
    const auto round_cost = [&](int parts) {
      return std::min(operand.steps, ceil_div(operand.groups(), parts) * kGroupSteps) *
                 (tile_chunks + (product.expanded ? kLoadCost : kDecodeCost)) +
             tile_chunks * kFinishCost + (parts > 1 ? kJoinCost + tile_chunks * parts * last * kPartCost : 0);
    };
    for (int parts = 1; parts <= (last > 0 ? most_parts : 1) && parts * last <= clusters; ++parts) {
      const double cost = rounds * round_cost(1) + (last > 0 ? round_cost(parts) : 0);
      if (cost >= least) continue;
      schedule.parts = parts;
      schedule.whole_items = parts > 1 ? items - last : items;
      schedule.jobs = items + last * (parts - 1);
      schedule.clusters = std::min(clusters, schedule.jobs);
      least = cost, best = schedule;
    }
  }
  return best;
}

}  // namespace nibble::cuda
