#include "backends/cuda/prompt/linear.h"

#include <algorithm>

#include "backends/cuda/kernel_sets.h"
#include "backends/cuda/prompt/portable/product.h"
#include "backends/cuda/weights/pack.h"
#include "core/faults.h"

namespace nibble::cuda {
namespace {

using enum Linear::Epilogue;

// Returns false, and leaves the product alone, if it has no room for the segment or for its table.
bool add_segment(Product& product, Product::Segment segment) {
  if (product.segment_count == Product::kMaxSegments) return false;
  const PackedMatrix& matrix = segment.matrix;
  if (looks_up(matrix.format)) {
    const auto serves = [&](int table) {
      const PackedMatrix& other = product.segments[product.table_segments[table]].matrix;
      return other.format == matrix.format && std::ranges::equal(other.levels, matrix.levels);
    };
    while (segment.table < product.tables && !serves(segment.table)) ++segment.table;
    if (segment.table == Product::kMaxTables) return false;
    if (segment.table == product.tables) product.table_segments[product.tables++] = product.segment_count;
  }
  segment.first_strip = product.strips;
  product.segments[product.segment_count++] = segment;
  product.strips += ceil_div(matrix.rows, kStripRows);
  return true;
}

Int8Matrix measure_int8(const Weight& weight, const PackedMatrix& packed, Denominator denominator, Arena& arena) {
  const bool reads_header = has_grid(weight.format) && !arena.planning();
  Int8Matrix matrix = describe_int8(packed, weight.format, reads_header ? weight.load().header : Header{}, denominator);
  auto* inverses = arena.take<Bfloat16>(int64_t{packed.bands()} * kBandRows, &MemoryPlan::weight_bytes);
  if (!arena.planning()) measure_rows(matrix, inverses, nullptr);
  matrix.inverses = inverses;
  return matrix;
}

// W4A4's factor on the sums, 1 / (d_x · d_w).
float float4_alpha(const Weight& weight) {
  const Header header = weight.load().header;
  return 1 / (float4_divisor(weight) * (header.divides ? header.scale : 1 / header.scale));
}

// Points the segments at consecutive expanded copies, and returns their size.
int64_t use_expansions(Product& product, uint8_t* first) {
  int64_t bytes = 0;
  for (Product::Segment& segment : std::span(product.segments, product.segment_count)) {
    segment.matrix.tiles = first ? first + bytes : nullptr;
    segment.matrix.tile_bytes = Int8Matrix::kExpandedTileBytes;
    bytes += segment.matrix.bytes();
  }
  product.tables = 0;
  product.expanded = true;
  return bytes;
}

void run_product(const Product& product, const Card& card, cudaStream_t stream) {
  const bool int8 = product.operand.arithmetic == Arithmetic::kInt8;
  visit_kernels(card, [&]<KernelSet kSet>() {
    if constexpr (kSet == KernelSet::kHopper) {
      (int8 ? run_int8_product : run_bf16_product)(product, stream);
    } else {
      const bool nvfp4 = product.operand.arithmetic == Arithmetic::kNvfp4;
      (int8    ? portable::run_int8_product
       : nvfp4 ? portable::run_nvfp4_product
               : portable::run_bf16_product)(product, card, stream);
    }
  });
}

Expansion expansion_of(const Product& packed, const Product& expanded) {
  Expansion expansion{.count = packed.segment_count};
  for (int index = 0; index < expansion.count; ++index) {
    expansion.sources[index] = packed.segments[index].matrix;
    expansion.targets[index] = expanded.segments[index].matrix;
  }
  return expansion;
}

}  // namespace

// The scratch of one width. Both the stated size and the pointers that kernels get come from this.
struct PromptLinear::Layout {
  int32_t* partials;
  uint8_t* expansion;
  Rows projection;
  Operand operand;
  int64_t bytes;
};

PromptLinear::PromptLinear(const Resources& resources, int op, Arena& arena)
    : card_(resources.card),
      method_(linear_method(std::get<Linear>(resources.program.ops[op]), 1, resources.options, card_)),
      wide_method_(
          linear_method(std::get<Linear>(resources.program.ops[op]), kMostFusedRows + 1, resources.options, card_)),
      arithmetic_(route_of(method_).activations == Rounding::kInt8 ? Arithmetic::kInt8 : Arithmetic::kBf16) {
  const auto& linear = std::get<Linear>(resources.program.ops[op]);
  if (linear.norm) preparation_ = {resources.norm_weight(op), linear.norm->epsilon};
  std::vector<float> divisors;
  for (const SharedWeight& weight : linear.segments) {
    divisors.push_back(route_of(method_).activations == Rounding::kFloat4 ? float4_divisor(*weight) : 0);
  }
  // Beside a matrix that keeps 16 bits, the scratch is laid out for that one.
  if (method_ == LinearMethod::kBlockScaled && std::ranges::count(divisors, 0) == 0) arithmetic_ = Arithmetic::kNvfp4;
  // Gate and up can share a kernel only if they share their rounded input, and a portable one their kind of tile.
  const bool gated = linear.epilogue == kSwiGlu;
  const auto tile = [&](int index) { return resources.weights[linear.segments[index]].format; };
  const bool unlike = gated && card_.kernels() == KernelSet::kPortable && tile(0) != tile(1);
  if (gated && (method_ == LinearMethod::kInt8Unfused || divisors[0] != divisors[1] || unlike))
    unfused_cols_ = linear.out.cols;

  const auto denominator = method_ == LinearMethod::kInt8Full ? Denominator::kFull : Denominator::kOptimal;
  int first_row = 0;
  for (int index = 0; index < std::ssize(linear.segments); ++index) {
    const Weight& weight = *linear.segments[index];
    Product::Segment segment{.matrix = {resources.weights[linear.segments[index]]},
                             .bias = linear.bias.empty() ? nullptr : resources.bias(op) + first_row,
                             .first_col = gated ? index * round_up(unfused_cols_, kTileCols) : first_row};
    if (arithmetic_ == Arithmetic::kInt8) segment.matrix = measure_int8(weight, segment.matrix, denominator, arena);
    if (divisors[index] != 0) segment.matrix.scale = float4_alpha(weight);
    add(segment, divisors[index], unfused_cols_ > 0 ? kStore : linear.epilogue);
    first_row += segment.matrix.rows;
  }
  if (injected("denominator_of_other_matrix") && gated && arithmetic_ == Arithmetic::kInt8) {
    Product::Segment* segments = launches_[0].product.segments;
    if (linear.segments[0]->format == linear.segments[1]->format) {
      std::swap(segments[0].matrix.denominator, segments[1].matrix.denominator);
    }
  }
}

void PromptLinear::add(const Product::Segment& segment, float float4_divisor, Linear::Epilogue epilogue) {
  const bool same_input = !launches_.empty() && launches_.back().float4_divisor == float4_divisor;
  if (same_input && add_segment(launches_.back().product, segment)) return;
  launches_.push_back({{.epilogue = epilogue}, float4_divisor});
  add_segment(launches_.back().product, segment);
}

Operand PromptLinear::operand_shape(int rows) const {
  const int chunks = ceil_div(rows, kChunkTokens);
  return {.arithmetic = arithmetic_,
          .rows = rows,
          .chunks = chunks,
          .steps = launches_[0].product.segments[0].matrix.steps,
          .plane_rows = chunks * kChunkTokens};
}

Product PromptLinear::at_width(Product product, const Operand& operand, uint8_t* expansion) const {
  const bool wide_arm = method_ == LinearMethod::kInt8Unfused && is_wide(operand.rows);
  if (method(operand.rows) == LinearMethod::kInt8Expanded || wide_arm) use_expansions(product, expansion);
  product.operand = operand;
  if (injected("unpadded_scale_plane")) product.operand.plane_rows = round_up(operand.rows, 16);
  if (card_.kernels() == KernelSet::kHopper) product.schedule = plan_schedule(product, card_);
  return product;
}

PromptLinear::Layout PromptLinear::lay_out(int rows, uint8_t* scratch) const {
  Layout layout{.operand = operand_shape(rows)};
  const auto take = [&](int64_t bytes) {
    const int64_t offset = round_up(layout.bytes, 256);
    layout.bytes = offset + bytes;
    return scratch ? scratch + offset : nullptr;
  };
  int64_t partial_bytes = 0, expansion_bytes = 0;
  for (const Launch& launch : launches_) {
    Product product = at_width(launch.product, layout.operand, nullptr);
    partial_bytes = std::max(partial_bytes, product.schedule.partial_bytes());
    if (product.expanded) expansion_bytes = std::max(expansion_bytes, use_expansions(product, nullptr));
  }
  layout.partials = reinterpret_cast<int32_t*>(take(partial_bytes));
  layout.expansion = take(expansion_bytes);
  const int stride = 2 * round_up(unfused_cols_, kTileCols);
  layout.projection = {take(int64_t{rows} * stride * sizeof(Bfloat16)), stride, stride, true};

  Operand& operand = layout.operand;
  const int64_t padded_rows = int64_t{operand.chunks} * kChunkTokens;
  operand.values = take(int64_t{operand.steps} * operand.chunks * chunk_bytes(arithmetic_));
  if (arithmetic_ == Arithmetic::kInt8) {
    operand.multipliers =
        reinterpret_cast<uint32_t*>(take(operand.groups() * kPlanes * padded_rows * sizeof(uint32_t)));
    operand.scales = reinterpret_cast<TokenScale*>(take(padded_rows * sizeof(TokenScale)));
  }
  return layout;
}

int64_t PromptLinear::scratch_bytes(int fewest_rows, int most_rows) const {
  // Among widths of one number of chunks, the need only grows.
  int64_t most = 0;
  for (int rows = most_rows; rows >= fewest_rows; rows = (rows - 1) / kChunkTokens * kChunkTokens) {
    if (rows > kSlabRows) most = std::max(most, lay_out(kSlabRows, nullptr).bytes);
    most = std::max(most, lay_out((rows - 1) % kSlabRows + 1, nullptr).bytes);
  }
  return most;
}

void PromptLinear::run(const Rows& in, const Rows& out, int rows, uint8_t* scratch, cudaStream_t stream) const {
  if (injected("grid_rounded_down") && rows > kChunkTokens) rows -= rows % kChunkTokens;
  for (int first = 0; first < rows; first += kSlabRows) {
    run_slab(in.from_row(first), out.from_row(first), std::min(kSlabRows, rows - first), scratch, stream);
  }
}

void PromptLinear::run_slab(const Rows& in, const Rows& out, int rows, uint8_t* scratch, cudaStream_t stream) const {
  const Layout layout = lay_out(rows, scratch);
  const int stored_rows = injected("unbounded_store") && rows % kChunkTokens != 0 ? rows + 1 : rows;
  Preparation preparation = preparation_;
  for (const Launch& launch : launches_) {
    Operand operand = layout.operand;
    if (method_ == LinearMethod::kBlockScaled && launch.float4_divisor != 0) operand.arithmetic = Arithmetic::kNvfp4;
    if (&launch == &launches_.front() || launch.float4_divisor != preparation.float4_divisor) {
      preparation.float4_divisor = launch.float4_divisor;
      prepare_operand(in, preparation, operand, card_, stream);
    }
    Product product = at_width(launch.product, operand, layout.expansion);
    product.out = unfused_cols_ > 0 ? layout.projection : out;
    product.rows = unfused_cols_ > 0 ? rows : stored_rows;
    product.partials = layout.partials;
    if (product.expanded) expand(expansion_of(launch.product, product), stream);
    run_product(product, card_, stream);
  }
  if (unfused_cols_ == 0) return;
  const Rows& projection = layout.projection;
  swiglu_rows(projection.columns(0, out.cols), projection.columns(projection.stride / 2, out.cols), out, stored_rows,
              stream);
}

}  // namespace nibble::cuda
