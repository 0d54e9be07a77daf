#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <numeric>
#include <set>

#include "backends/cuda/backend.h"
#include "backends/cuda/prompt/linear.h"
#include "cuda/small_model.h"
#include "formats/gqh.h"
#include "selftest/ingredients.h"

namespace nibble::cuda {
namespace {

using enum Format;
using enum Linear::Epilogue;
using selftest::Segment;

bool skipped_without_gpu() {
  const std::optional<std::string> reason = why_no_cuda();
  if (reason) MESSAGE("skipped: ", *reason);
  return reason.has_value();
}

// One linear operator, planned without memory unless `arena_bytes` are given.
struct Fixture {
  Fixture(const std::vector<Segment>& segments, int cols, Linear::Epilogue epilogue, const std::string& route,
          int64_t arena_bytes = 0)
      : arena(arena_bytes > 0 ? std::make_unique<Arena>(arena_bytes) : std::make_unique<Arena>()) {
    selftest::add_linear(program, program.tensor(cols), segments, epilogue, false);
    resources.emplace(program, Limits{}, BackendOptions{.forced_route = route}, Card{}, *arena, Progress{});
    linear.emplace(*resources, 0, *arena);
  }

  Program program;
  std::unique_ptr<Arena> arena;
  std::optional<Resources> resources;
  std::optional<PromptLinear> linear;
};

TEST_CASE("the optimal denominators are the published ones") {
  const std::pair<Format, std::vector<int>> tables[] = {
      {kGqh4, {120, 118, 114, 122, 110, 116, 86, 111, 121, 118, 112, 118}},
      {kGqh3, {124, 118, 126, 120, 120, 71, 124, 121, 93, 81, 99, 64}},
      {kGqh2H, {120, 112, 89, 122, 81, 84, 98, 107, 105, 110, 94, 125}}};
  for (const auto& [format, denominators] : tables) {
    for (uint8_t grid = 0; grid < kGqhGrids; ++grid) {
      const auto of = [&, format = format](Denominator rule) {
        return -Half{describe_int8({}, format, {.grid = grid}, rule).levels[0]}.value();
      };
      CHECK(of(Denominator::kOptimal) == denominators[grid]);
      CHECK(of(Denominator::kFull) == 127);
    }
  }
}

TEST_CASE("every schedule fits the card and covers its items") {
  for (const Card& card : {Card{}, Card{.multiprocessors = 114}, Card{.multiprocessors = 16}}) {
    for (const Arithmetic arithmetic : {Arithmetic::kBf16, Arithmetic::kInt8}) {
      for (const auto& [strips, steps, tile_bytes, tables] :
           {std::array{1, 1, 4096, 2}, {80, 136, 1104, 1}, {258, 40, 2176, 2}, {544, 40, 848, 1}}) {
        Product product{.segment_count = 1, .strips = strips, .tables = tables};
        product.segments[0].matrix.tile_bytes = tile_bytes;
        for (int chunks = 1; chunks <= 64; ++chunks) {
          product.operand = {.arithmetic = arithmetic, .chunks = chunks, .steps = steps};
          const Schedule schedule = plan_schedule(product, card);
          const int items = ceil_div(strips, kPanelStrips) * schedule.token_tiles;
          REQUIRE(schedule.shared_bytes <= card.shared_bytes);
          REQUIRE(schedule.stages >= 2);
          REQUIRE(schedule.token_tiles * schedule.tile_chunks >= chunks);
          REQUIRE(schedule.jobs == schedule.whole_items + (items - schedule.whole_items) * schedule.parts);
          REQUIRE(schedule.jobs - schedule.whole_items <= schedule.clusters);
          REQUIRE(schedule.clusters * kClusterBlocks <= card.multiprocessors);
          REQUIRE(schedule.parts <= (arithmetic == Arithmetic::kInt8 ? product.operand.groups() : 1));
        }
      }
    }
  }
}

TEST_CASE("fused SwiGLU needs at most 48 MiB up to 8,192 tokens, and an interval's need is that of its worst width") {
  const Segment half{kGqh3, 17408};
  for (const std::string route : {"linear.bf16", "linear.int8", "linear.int8_unfused"}) {
    const Fixture fixture({half, half}, 5120, kSwiGlu, route);
    const PromptLinear& linear = *fixture.linear;
    CHECK((linear.scratch_bytes(1, 8192) <= 48 << 20) == (route != "linear.int8_unfused"));
    for (const auto& [fewest, most] : {std::pair{1, 1}, {60, 700}, {4000, 4300}}) {
      int64_t worst = 0;
      for (int rows = fewest; rows <= most; ++rows) worst = std::max(worst, linear.scratch_bytes(rows, rows));
      CHECK(linear.scratch_bytes(fewest, most) == worst);
    }
  }
}

TEST_CASE("a linear operator's last written byte of scratch is the last that it states") {
  if (skipped_without_gpu()) return;
  constexpr int kCols = 1024, kMostRows = 4200, kScratchBytes = 32 << 20;
  constexpr uint8_t kPoison = 0xa5;
  const Segment half{.format = kNvfp4, .rows = 640, .input_scale = 1e-3F};
  for (const Route& route : prompt_routes(Card{})) {
    if (route.op != "linear") continue;
    const Fixture fixture({half, {kGqh4, half.rows}}, kCols, kSwiGlu, std::string(route.name), 4 * kScratchBytes);
    Arena& arena = *fixture.arena;
    const float* values = arena.upload(selftest::noise(1, kMostRows * kCols, 0, 1));
    const Rows in{const_cast<float*>(values), kCols, kCols, false};
    const Rows out{arena.take<float>(int64_t{kMostRows} * half.rows), half.rows, half.rows, false};
    auto* workspace = arena.take<uint8_t>(kScratchBytes);
    std::vector<uint8_t> scratch(kScratchBytes);
    for (const int rows : {1, 119, 513, kMostRows}) {
      check(cudaMemset(workspace, kPoison, kScratchBytes));
      fixture.linear->run(in, out, rows, workspace, nullptr);
      check(cudaMemcpy(scratch.data(), workspace, kScratchBytes, cudaMemcpyDeviceToHost));
      const auto last = std::find_if(scratch.rbegin(), scratch.rend(), [](uint8_t byte) { return byte != kPoison; });
      INFO(std::string(route.name), " at ", rows);
      CHECK(scratch.rend() - last == fixture.linear->scratch_bytes(rows, rows));
    }
  }
}

TEST_CASE("two executors can run prompts of different widths from two threads") {
  if (skipped_without_gpu()) return;
  const auto run_prompts = [](int rows) {
    const Limits limits{.pages = ceil_div(rows, kPageTokens), .context = rows, .prompt_rows = rows};
    const auto executor = make_cuda_backend({})->load(small_model(768, 509), limits);
    SequenceState sequence{.pages = std::vector<int32_t>(limits.pages)};
    std::iota(sequence.pages.begin(), sequence.pages.end(), 0);
    std::set<std::vector<float>> results;
    for (int pass = 0; pass < 300; ++pass) {
      executor->submit({RowKind::kPrompt, {{&sequence, rows, 0}}, std::vector<int32_t>(rows, 7)});
      executor->collect();
      results.insert(executor->read({0, 768}, 1));
    }
    return results;
  };
  // The narrow one asks for far more shared memory for the same kernel.
  auto narrow = std::async(std::launch::async, run_prompts, 64),
       wide = std::async(std::launch::async, run_prompts, 256);
  const std::set<std::vector<float>> first_rows = narrow.get();
  CHECK(first_rows.size() == 1);
  CHECK((wide.get() == first_rows));
}

TEST_CASE("every prompt length agrees with decoding token by token, and with every other length bit for bit") {
  if (skipped_without_gpu()) return;
  constexpr int kWidth = 768, kVocabulary = 509, kChunk = 2048, kLongest = kChunk + 1;
  const Program program = small_model(kWidth, kVocabulary);
  const Limits limits{.pages = ceil_div(kLongest, kPageTokens), .context = kLongest, .prompt_rows = kChunk};
  std::vector<int> lengths(600);
  std::iota(lengths.begin(), lengths.end(), 1);
  lengths.insert(lengths.end(), {767, 1025, kMostFusedRows, kMostFusedRows + 1, kChunk - 1, kChunk, kChunk + 1});

  // A tenth of GQH4's divergence is 2.3% of error in each product, and a row has passed through four in sequence.
  for (const auto& [activations, bound] : {std::pair{Activations::kAuto, 0.046}, {Activations::k16, 0.015}}) {
    const auto executor = make_cuda_backend({.activations = activations})->load(program, limits);
    const auto stream_of = [&](RowKind kind, int length) {
      SequenceState sequence{.pages = std::vector<int32_t>(limits.pages)};
      std::iota(sequence.pages.begin(), sequence.pages.end(), 0);
      std::vector<float> stream;
      while (sequence.length < length) {
        const int rows = kind == RowKind::kDecode ? 1 : std::min(kChunk, length - sequence.length);
        Batch batch{kind, {{&sequence, rows, kind == RowKind::kDecode ? 1 : 0}}};
        for (int row = 0; row < rows; ++row) batch.tokens.push_back((sequence.length + row) * 37 % kVocabulary);
        executor->submit(batch);
        executor->collect();
        sequence.commit(kind, rows);
        std::ranges::copy(executor->read({0, kWidth}, rows), std::back_inserter(stream));
      }
      return stream;
    };
    const std::vector<float> decoded = stream_of(RowKind::kDecode, kLongest);
    const std::vector<float> longest = stream_of(RowKind::kPrompt, kLongest);
    double worst = 0;
    for (size_t first = 0; first < decoded.size(); first += kWidth) {
      double error = 0, size = 0;
      for (size_t i = first; i < first + kWidth; ++i) {
        error += std::pow(longest[i] - decoded[i], 2);
        size += std::pow(decoded[i], 2);
      }
      REQUIRE(error <= bound * bound * size);
      worst = std::max(worst, std::sqrt(error / size));
    }
    MESSAGE("largest relative error of a row: ", worst);
    for (const int length : lengths) {
      const std::vector<float> stream = stream_of(RowKind::kPrompt, length);
      const auto equal_rows = (std::ranges::mismatch(stream, longest).in1 - stream.begin()) / kWidth;
      CHECK(equal_rows == length);
    }
  }
}

}  // namespace
}  // namespace nibble::cuda
