#include "backends/cuda/prompt/portable/product.h"

namespace nibble::cuda::portable {

Grid plan_grid(const Product& product, const Card& card) {
  Grid grid{.panels = ceil_div(product.strips, kPanelStrips),
            .chunks = product.operand.chunks,
            .shared_bytes = kStages * kStageBytes + product.tables * kTableBytes};
  const int last = grid.pairs() % card.multiprocessors, odd = grid.chunks % kPairChunks * grid.panels;
  grid.whole_pairs = grid.pairs() - (last * kPairChunks + odd <= card.multiprocessors ? last : 0);
  return grid;
}

}  // namespace nibble::cuda::portable
