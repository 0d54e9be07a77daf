// The planners, for every card that this build can assume. None of this needs a GPU.
#include <doctest/doctest.h>

#include <algorithm>
#include <vector>

#include "backends/cuda/backend.h"
#include "backends/cuda/decode/partition.h"
#include "backends/cuda/kernel_sets.h"
#include "backends/cuda/prompt/portable/product.h"
#include "core/error.h"
#include "cuda/small_model.h"

namespace nibble::cuda {
namespace {

void for_every_card(const auto& test) {
  for (const NamedCard& each : named_cards()) {
    const auto built = []<KernelSet kSet>() { return kSet; };
    if (visit_kernels(each.card, built) != each.card.kernels()) continue;
    INFO(std::string(each.name));
    test(std::string(each.name), each.card);
  }
}

TEST_CASE("an assumed card has its own features, within the real card's limits") {
  if (!NIBBLE_PORTABLE_KERNELS) {
    MESSAGE("skipped: built without the portable kernels");
    return;
  }
  const Card small{86, 99 << 10, 46};
  CHECK(assume_card("RTX3090", nullptr).multiprocessors == 82);
  CHECK(assume_card("rtx3090", &small).multiprocessors == 46);
  CHECK(assume_card("sm_100", &small).shared_bytes == small.shared_bytes);
  CHECK(assume_card("sm_100", &small).kernels() == KernelSet::kPortable);
  CHECK_THROWS_AS(assume_card("sm_90", &small), InvalidInput);
  CHECK_THROWS_WITH(assume_card("sm_75", nullptr), doctest::Contains("the names are sm_80, sm_86"));
}

TEST_CASE("every card has a route and a plan for every width") {
  const Program program = small_model(768, 509);
  for_every_card([&](const std::string& name, const Card& card) {
    CHECK(card.shared_bytes >= shared_limit(card.kernels()));
    for (const Activations activations : {Activations::k16, Activations::k8}) {
      const auto backend = make_cuda_backend({.activations = activations, .card = name});
      const auto listed = [&](const Op& op, RowKind kind, int rows) {
        return std::ranges::count(backend->routes(), backend->route(op, kind, rows).name, &Route::name) == 1;
      };
      int64_t previous = 0;
      for (int rows = 1; rows <= kMaxDecodeRows; ++rows) {
        const int prompt_rows = rows * kPageTokens;
        for (const Op& op : program.ops) {
          REQUIRE((listed(op, RowKind::kDecode, rows) && listed(op, RowKind::kPrompt, prompt_rows - rows + 1)));
        }
        const Limits limits{
            .pages = 256, .context = 16384, .prompt_rows = prompt_rows, .decode_rows = rows, .outputs = rows};
        const int64_t bytes = backend->plan(program, limits).workspace_bytes;
        REQUIRE(bytes >= previous);
        previous = bytes;
      }
    }
  });
}

TEST_CASE("the block-scaled route is taken only on sm_120, and only once it is armed") {
  Program program;
  const selftest::Segment calibrated{.format = Format::kNvfp4, .rows = 64, .input_scale = 1};
  selftest::add_linear(program, program.tensor(256), {calibrated}, Linear::Epilogue::kStore, false);
  for_every_card([&](const std::string& name, const Card& card) {
    const auto route = [&](const std::string& forced, const std::vector<std::string>& armed) {
      const BackendOptions options{
          .activations = Activations::k4, .forced_route = forced, .card = name, .armed_routes = armed};
      return std::string(make_cuda_backend(options)->route(program.ops[0], RowKind::kPrompt, 100).name);
    };
    CHECK(route("", {}) == "linear.w4a4");
    CHECK(route("linear.block_scaled", {}) == "linear.w4a4");
    CHECK(route("", {"linear.block_scaled"}) == (card.capability == 120 ? "linear.block_scaled" : "linear.w4a4"));
  });
}

TEST_CASE("on every card the shares of a decode product take each stage once") {
  for_every_card([](const std::string& /*name*/, const Card& card) {
    for (const auto& [rows, steps] : {std::pair{1, 1}, {5120, 136}, {17408, 40}, {248320, 40}}) {
      decode::Product product{.segment_count = 1};
      const PackedMatrix& matrix = product.segments[0].matrix = {.rows = rows, .steps = steps, .tile_bytes = 1104};
      const decode::Partition parts = decode::partition(product, card.multiprocessors);
      REQUIRE(std::ssize(parts.shares) == card.multiprocessors);
      int next = 0;
      for (const decode::Share& share : parts.shares) {
        if (share.end_stage == share.first_stage) continue;
        REQUIRE((share.first_stage == next && share.first_ply < parts.plies));
        next = share.end_stage;
      }
      CHECK(next == matrix.bands() * steps);
    }
  });
}

TEST_CASE("on every card the portable product fits, and its blocks take each chunk of each panel once") {
  for_every_card([](const std::string& /*name*/, const Card& card) {
    for (const int strips : {1, 80, 258, 544}) {
      for (int chunks = 1; chunks <= 64; ++chunks) {
        const Product product{.strips = strips, .tables = Product::kMaxTables, .operand = {.chunks = chunks}};
        const portable::Grid grid = portable::plan_grid(product, card);
        REQUIRE(grid.shared_bytes <= card.shared_bytes);
        std::vector<int> visits(int64_t{ceil_div(strips, kPanelStrips)} * chunks);
        for (int block = 0; block < grid.blocks(); ++block) {
          const portable::Item item = grid.item(block);
          REQUIRE(item.first_chunk + item.chunks <= chunks);
          for (int i = 0; i < item.chunks; ++i) ++visits.at(item.panel * chunks + item.first_chunk + i);
        }
        REQUIRE(std::ranges::count(visits, 1) == std::ssize(visits));
      }
    }
  });
}

}  // namespace
}  // namespace nibble::cuda
