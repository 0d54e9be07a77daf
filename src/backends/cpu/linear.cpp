#include <algorithm>
#include <utility>

#include "backends/cpu/operators.h"
#include "core/error.h"
#include "core/faults.h"

namespace nibble::cpu {
namespace {

// From two rows on, decoding a tile once into the cache is quicker than decoding it in registers for each.
constexpr int kMaxStreamRows = 1;

// A thread multiplies a band of panels by a run of tokens at a time. At these sizes its sums and one tile's inputs take
// under half of a 1 MB second-level cache.
constexpr int kMaxBandRows = 128;
constexpr int kMaxRunTokens = 264;  // A multiple of every kernel's tile of tokens.

const Route& route_of(Method method) { return kRoutes[static_cast<int>(method)]; }

struct Scratch : ScratchLayout {
  Scratch(const Linear& op, const Context& context) {
    const int64_t rows = host::max_rows(context.limits);
    if (op.norm || injected("shifted_activation_group")) floats = add<float>(rows * op.in.cols);
    blocks = add<InputBlock>(rows * ceil_div(op.in.cols, kBlockCols) + kStreamTokens);
    const int64_t tokens = std::min<int64_t>(rows, kMaxRunTokens) + kStreamTokens;
    for (auto& part : sums) part = add<float>(kMaxBandRows * tokens, context.threads);
  }

  Part<float> floats;
  Part<InputBlock> blocks;
  std::array<Part<float>, 2> sums;  // The second is for SwiGLU.
};

class LinearKernel {
 public:
  LinearKernel(const Linear& op, std::vector<SharedPacked> segments, const Context& context)
      : op_(op), context_(context), scratch_(op, context) {
    op_.segments.clear();  // They would keep the unpacked weights alive.
    for (int first_row = 0; SharedPacked & weights : segments) {
      segments_.push_back({std::move(weights), first_row});
      first_row += segments_.back().weights->rows;
    }
  }

  const Route& operator()(const host::Pass& pass) {
    Method coarsest = Method::kFloat;
    for (Segment& segment : segments_) {
      segment.method = context_.planner.method(segment.weights->table, pass.kind, pass.width());
      coarsest = std::max(coarsest, segment.method);
    }
    multiply(pass, prepare_inputs(pass, coarsest != Method::kFloat));
    return route_of(coarsest);
  }

 private:
  struct Segment {
    SharedPacked weights;
    int first_row;
    Method method = Method::kFloat;  // In the current pass.
  };

  struct Band {
    const Segment* leader;  // The first of those that advance together.
    int first_panel;
    int panels;
    int first_token;
    int tokens;
  };

  // Returns the inputs as floats, and also leaves them in the scratch blocks if `quantised`.
  const float* prepare_inputs(const host::Pass& pass, bool quantised) const {
    const int64_t cols = op_.in.cols;
    const bool shifted = injected("shifted_activation_group") && cols >= kTileCols + 2 * kBlockCols;
    float* floats = op_.norm || shifted ? scratch_.floats.in(pass) : pass.at(op_.in, 0);
    context_.team->share(pass.width(), [&](int begin, int end, int /*thread*/) {
      for (int row = begin; row < end; ++row) {
        float* x = floats + row * cols;
        if (op_.norm) context_.kernels.normalise(pass.at(op_.in, row), *op_.norm, x);
        if (shifted) {
          if (!op_.norm) std::copy_n(pass.at(op_.in, row), cols, x);
          std::copy_n(x + kTileCols + kBlockCols, kBlockCols, x + kTileCols);
        }
        if (quantised) context_.kernels.quantise(x, op_.in.cols, scratch_.blocks.in(pass) + row, pass.width());
      }
    });
    return floats;
  }

  // SwiGLU's two segments advance together, and others one after the other.
  int together() const { return op_.epilogue == Linear::Epilogue::kSwiGlu ? 2 : 1; }

  // The threads share the panels of all segments, once for each run of tokens.
  void multiply(const host::Pass& pass, const float* floats) const {
    const int run_tokens = round_up(ceil_div(pass.width(), ceil_div(pass.width(), kMaxRunTokens)), 24);
    const int band_panels = kMaxBandRows / (kPanelVectors * context_.kernels.lanes);
    int panels = 0;
    for (const Segment& segment : std::span(segments_).first(segments_.size() / together())) {
      panels += segment.weights->panels;
    }

    context_.team->share(panels * ceil_div(pass.width(), run_tokens), [&](int begin, int end, int thread) {
      while (begin < end) {
        Band band = {segments_.data(), begin % panels, 0, begin / panels * run_tokens};
        for (; band.first_panel >= band.leader->weights->panels; ++band.leader) {
          band.first_panel -= band.leader->weights->panels;
        }
        band.panels = std::min({end - begin, band_panels, band.leader->weights->panels - band.first_panel});
        band.tokens = std::min(run_tokens, pass.width() - band.first_token);
        multiply_band(pass, floats, band, thread);
        begin += band.panels;
      }
    });
  }

  void multiply_band(const host::Pass& pass, const float* floats, const Band& band, int thread) const {
    Product products[2];
    for (int index = 0; index < together(); ++index) {
      const Segment& segment = band.leader[index];
      products[index] = {.weights = segment.weights.get(),
                         .method = segment.method,
                         .first_panel = band.first_panel,
                         .panels = band.panels,
                         .tokens = band.tokens,
                         .floats = floats + int64_t{band.first_token} * op_.in.cols,
                         .blocks = scratch_.blocks.in(pass) + band.first_token,
                         .block_stride = pass.width(),
                         .bias = op_.bias.empty() ? nullptr : &op_.bias[segment.first_row],
                         .sums = scratch_.sums[index].in(pass, thread)};
      context_.kernels.multiply(products[index]);
    }
    float* out = pass.at(op_.out, band.first_token) + band.leader->first_row;
    context_.kernels.finish(products, op_.epilogue, out, op_.out.cols);
  }

  Linear op_;
  Context context_;
  Scratch scratch_;
  std::vector<Segment> segments_;
};

}  // namespace

Planner::Planner(const BackendOptions& options) : floats_only_(options.activations == Activations::k16) {
  if (options.forced_route.empty()) return;
  const auto* route = std::ranges::find(kRoutes, options.forced_route, &Route::name);
  if (route == kRoutes.end()) {
    throw InvalidInput("the cpu back end has no route \"{}\"; its linear routes are {}, {}, {} and {}",
                       options.forced_route, kRoutes[0].name, kRoutes[1].name, kRoutes[2].name, kRoutes[3].name);
  }
  if (route->op == "linear") forced_ = static_cast<Method>(route - kRoutes.begin());
}

Method Planner::method(const LevelTable& table, RowKind kind, int rows) const {
  if (!table.fits_int8) return Method::kFloat;
  if (forced_ && forced_ != Method::kFold8) return *forced_;
  if (floats_only_) return Method::kFloat;
  if (table.folds && kind == RowKind::kPrompt) return Method::kFold8;
  const bool narrow = injected("threshold_off_by_one") ? rows < kMaxStreamRows : rows <= kMaxStreamRows;
  return narrow ? Method::kStream8 : Method::kTile8;
}

const Route& Planner::route(const Linear& op, RowKind kind, int rows) const {
  Method coarsest = Method::kFloat;
  for (const SharedWeight& weight : op.segments) {
    // Only GQH4 has grids that are too wide for int8, and only its header can tell.
    const Header header = weight->format == Format::kGqh4 ? weight->load().header : Header{};
    coarsest = std::max(coarsest, method(level_table(weight->format, header), kind, rows));
  }
  return route_of(coarsest);
}

host::Footprint footprint(const Linear& op, const Context& context) {
  return {.scratch_bytes = Scratch(op, context).bytes()};
}

host::Kernel compile(const Linear& op, std::vector<SharedPacked> segments, const Context& context) {
  return LinearKernel(op, std::move(segments), context);
}

}  // namespace nibble::cpu
