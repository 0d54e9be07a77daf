#include "bench/ops.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "bench/statistics.h"
#include "core/error.h"
#include "core/stopwatch.h"
#include "ops/describe.h"
#include "selftest/ingredients.h"

namespace nibble {
namespace {

constexpr int kCacheMultiple = 4;  // A pass streams so many times the last-level cache.
constexpr int kMostCopies = 512;
constexpr int kLeastGpuCalls = 48;      // The launch of a pass and the copies at its ends are spread over these.
constexpr int kMostElements = 1 << 20;  // In one dimension.
constexpr double kLeastGain = 1.03;
constexpr double kCliff = 1.15;

bool is_matrix(const OpSweep& sweep) { return sweep.op == "linear" || sweep.op == "swiglu"; }

// What one call must move and compute.
struct Cost {
  double bytes = 0;
  double flops = 0;
};

Cost cost_of(const OpSweep& sweep, int rows) {
  const std::vector<int>& shape = sweep.shape;
  if (is_matrix(sweep)) {
    const int64_t weights = int64_t{shape[0]} * shape[1];
    return {static_cast<double>(info(sweep.format).bytes(weights)), 2.0 * static_cast<double>(weights) * rows};
  }
  if (sweep.op == "attention") {
    return {2.0 * (sweep.depth + rows) * shape[1] * shape[2] * sweep.options.kv_bits / 8,
            4.0 * rows * (sweep.depth + (rows + 1) / 2.0) * shape[0] * shape[2]};
  }
  const double state = 1.0 * shape[0] * shape[2] * shape[2];  // Read and written; decayed, and in three products.
  return {2 * sizeof(float) * state, 7 * state * rows};
}

int input_cols(const OpSweep& sweep) {
  const std::vector<int>& shape = sweep.shape;
  if (is_matrix(sweep)) return shape[1];
  return sweep.op == "attention" ? (shape[0] + 2 * shape[1]) * shape[2]
                                 : selftest::DeltaNetShape{shape[1], shape[0], shape[2]}.in_cols();
}

void add_op(Program& program, Tensor in, const OpSweep& sweep) {
  const std::vector<int>& shape = sweep.shape;
  if (sweep.op == "linear") {
    selftest::add_linear(program, in, {{sweep.format, shape[0]}}, Linear::Epilogue::kStore, false);
  } else if (sweep.op == "swiglu") {
    const selftest::Segment half{sweep.format, shape[0] / 2};
    selftest::add_linear(program, in, {half, half}, Linear::Epilogue::kSwiGlu, false);
  } else if (sweep.op == "attention") {
    selftest::add_attention(program, in, {shape[1], shape[0] / shape[1], shape[2], shape[2]}, false);
  } else {
    selftest::add_deltanet(program, in, {shape[1], shape[0], shape[2]}, false);
  }
}

// The operator many times over, each copy with weights, cache or state of its own. As in a model its input and
// output are invisible, so a Tap stands at either end.
struct Repeated {
  Program program;
  Tensor source;
  int calls = 0;

  Repeated(const OpSweep& sweep, int copies, int least_calls) : calls(round_up(least_calls, copies)) {
    source = program.tensor(input_cols(sweep), true);
    const Tensor in = program.tensor(source.cols);
    program.ops.emplace_back(Tap{source, in});
    for (int copy = 0; copy < copies; ++copy) add_op(program, in, sweep);
    for (int call = copies; call < calls; ++call) program.ops.push_back(Op(program.ops[1 + call - copies]));

    program.tensors.resize(in.id + 2);  // All write the first copy's output.
    const Tensor out{in.id + 1, program.tensors.back().cols};
    for (int call = 1; call <= calls; ++call) {
      std::visit(
          [&](auto& op) {
            if constexpr (requires { op.out; }) op.out = out;
          },
          program.ops[call]);
    }
    program.ops.emplace_back(Tap{out, program.tensor(out.cols, true)});
  }

  const Op& op() const { return program.ops[1]; }
};

// A loaded program and one sequence, which stays at the sweep's depth.
class Timer {
 public:
  Timer(const OpSweep& sweep, const Repeated& repeated, std::shared_ptr<const Backend> backend)
      : sweep_(sweep), calls_(repeated.calls), backend_(std::move(backend)) {
    const int widest = std::ranges::max(sweep.widths);
    const int decode_rows = sweep.kind == RowKind::kDecode ? widest : 1;
    const int context = std::max(sweep.depth + widest, kPageTokens);
    const Limits limits{
        1,          ceil_div(context, kPageTokens), context, std::max(widest, kPageTokens), decode_rows, decode_rows,
        decode_rows};
    executor_ = backend_->load(repeated.program, limits);
    executor_->write(repeated.source, selftest::noise(0, limits.prompt_rows * repeated.source.cols, 0, 1));
    sequence_.pages.resize(limits.pages);
    std::iota(sequence_.pages.begin(), sequence_.pages.end(), 0);
    if (is_matrix(sweep)) return;
    run(RowKind::kPrompt, kPageTokens);  // Zeros would draw less power than real keys and states do.
    for (int page = 1; page < limits.pages; ++page) executor_->copy_page(0, page);
    sequence_.length = sweep.depth;
  }

  // The milliseconds of one call.
  double time(int rows) {
    if (sweep_.op == "deltanet" && sweep_.kind == RowKind::kDecode) {
      sequence_.pending = 0;  // Half of the previous step's rows are replayed, as in speculation.
      run(RowKind::kDecode, rows);
      sequence_.pending = std::min(sequence_.length, ceil_div(rows, 2));
    }
    Stopwatch stopwatch;
    run(sweep_.kind, rows);
    return stopwatch.lap_ms() / calls_;
  }

  std::string_view route() const { return std::ranges::find(executor_->records(), 1, &OpRecord::op)->route->name; }

 private:
  void run(RowKind kind, int rows) {
    executor_->submit({kind, {{&sequence_, rows, kind == RowKind::kDecode ? rows : 0}}, std::vector<int32_t>(rows)});
    executor_->collect();
  }

  const OpSweep& sweep_;
  int calls_;
  std::shared_ptr<const Backend> backend_;
  std::unique_ptr<Executor> executor_;
  SequenceState sequence_;
};

// One width on one route.
struct Job {
  std::shared_ptr<Timer> timer;
  int rows = 0;
  std::string route;
  std::vector<double> ms;

  OpTiming timing() const { return {rows, route, median(ms), quantile(ms, 0.25), quantile(ms, 0.75)}; }
};

// For each width the route that the back end chooses, and then the others that can serve and are worth asking about.
std::vector<Job> plan_jobs(const OpSweep& sweep, const Repeated& repeated,
                           const std::shared_ptr<const Backend>& backend, const selftest::BackendFactory& make) {
  const auto chooser = std::make_shared<Timer>(sweep, repeated, backend);
  std::vector<Job> jobs;
  std::vector<std::string_view> chosen;
  const auto twin = sweep.null_arm ? std::make_shared<Timer>(sweep, repeated, backend) : nullptr;
  for (const int rows : sweep.widths) {
    jobs.push_back({chooser, rows});
    if (twin) jobs.push_back({twin, rows});
    chosen.push_back(backend->route(repeated.op(), sweep.kind, rows).name);
  }
  for (const Route& route : backend->routes()) {
    if (route.op != op_name(repeated.op())) continue;
    BackendOptions options = sweep.options;
    options.forced_route = route.name;
    const std::shared_ptr<const Backend> forced = make(options);
    std::shared_ptr<Timer> timer;
    for (size_t i = 0; i < chosen.size(); ++i) {
      const bool neighbour =
          (i > 0 && chosen[i - 1] == route.name) || (i + 1 < chosen.size() && chosen[i + 1] == route.name);
      const bool serves = forced->route(repeated.op(), sweep.kind, sweep.widths[i]).name == route.name;
      if (!serves || chosen[i] == route.name || !(neighbour || sweep.all_routes)) continue;
      if (!timer) timer = std::make_shared<Timer>(sweep, repeated, forced);
      jobs.push_back({timer, sweep.widths[i]});
    }
  }
  std::ranges::stable_sort(jobs, {}, &Job::rows);
  return jobs;
}

}  // namespace

void check_sweep(const OpSweep& sweep) {
  const std::vector<int>& shape = sweep.shape;
  const auto require = [&](bool holds, std::string_view rule) {
    if (!holds) throw InvalidInput("{} {}: {}", sweep.op, fmt::join(shape, "x"), rule);
  };
  if (is_matrix(sweep)) {
    require(shape.size() == 2, "a shape is ROWSxCOLUMNS");
  } else {
    require(shape.size() == 3,
            sweep.op == "attention" ? "a shape is HEADSxKV_HEADSxSIZE" : "a shape is VALUE_HEADSxKEY_HEADSxSIZE");
  }
  require(std::ranges::min(shape) > 0 && std::ranges::max(shape) <= (is_matrix(sweep) ? kMostElements : 1024),
          "a dimension is too small or too large");
  if (is_matrix(sweep)) {
    const FormatInfo& format = info(sweep.format);
    require(shape[1] % format.block_weights == 0,
            fmt::format("{} needs a multiple of {} columns", format.name, format.block_weights));
    require(sweep.op != "swiglu" || shape[0] % 2 == 0, "the rows are those of gate and up together, so even");
  } else {
    require(shape[0] % shape[1] == 0, "the first count of heads must be a multiple of the second");
    require(shape[2] % 2 == 0, "a head's size must be even");
  }
  const int widest = std::ranges::max(sweep.widths);
  require(sweep.kind == RowKind::kPrompt || widest <= kMaxDecodeRows,
          fmt::format("a decode batch has at most {} rows; wider ones need --kind prompt", kMaxDecodeRows));
  require(int64_t{widest} * input_cols(sweep) <= int64_t{1} << 30, "the widest input has over 2^30 values");
}

OpSeries sweep_op(const OpSweep& sweep, const selftest::BackendFactory& make, const Ceilings& ceilings,
                  const Progress& progress) {
  check_sweep(sweep);
  const std::shared_ptr<const Backend> backend = make(sweep.options);
  const DeviceInfo device = backend->device();
  const double wanted = kCacheMultiple * static_cast<double>(device.cache_bytes) / cost_of(sweep, 1).bytes;
  const int copies = static_cast<int>(std::min<double>(wanted + 1, kMostCopies));
  const Repeated repeated(sweep, copies, device.backend == "cuda" ? kLeastGpuCalls : 1);

  OpSeries series{fmt::format("{} {}", describe(repeated.op()), kind_name(sweep.kind)), wanted < 2 * copies};
  if (!is_matrix(sweep)) series.name += fmt::format(" at depth {}", sweep.depth);

  // Every round visits every job, in a new order, so that drift and a hot predecessor meet them all alike. Round 0
  // only warms up.
  if (progress) progress(series.name, 0, sweep.rounds);
  std::vector<Job> jobs = plan_jobs(sweep, repeated, backend, make);
  std::vector<std::reference_wrapper<Job>> order(jobs.begin(), jobs.end());
  for (int round = 0; round <= sweep.rounds; ++round) {
    std::ranges::shuffle(order, std::mt19937(round));
    for (Job& job : order) {
      const double ms = job.timer->time(job.rows);
      if (round > 0) job.ms.push_back(ms);
      job.route = job.timer->route();
    }
    if (progress) progress(series.name, round, sweep.rounds);
  }

  for (const Job& job : jobs) {
    const OpTiming timing = job.timing();
    if (job.timer != jobs.front().timer) {
      series.points.back().others.push_back(timing);
      continue;
    }
    const Cost cost = cost_of(sweep, job.rows);
    const double bytes = 1000 * cost.bytes / timing.ms;
    const double flops = 1000 * cost.flops / timing.ms;
    series.points.push_back(
        {timing, bytes, flops, std::max(bytes / ceilings.bytes_per_second, flops / ceilings.flops_per_second)});
  }
  flag_points(series.points);
  return series;
}

void flag_points(std::vector<OpPoint>& points) {
  for (auto point = points.begin(); point != points.end(); ++point) {
    const auto excess = [&](const OpTiming& other) { return 100 * (point->ms / other.ms - 1); };
    const auto beats = [&](const OpTiming& other) { return point->low_ms > kLeastGain * other.high_ms; };
    if (const auto wider = std::find_if(point + 1, points.end(), beats); wider != points.end()) {
      point->flags.push_back(fmt::format("{:.0f}% slower than {} rows", excess(*wider), wider->rows));
    }
    if (point != points.begin() && point->low_ms / point->rows > kCliff * point[-1].high_ms / point[-1].rows) {
      point->flags.push_back(fmt::format("cliff: {:.0f}% slower than {} rows", excess(point[-1]), point[-1].rows));
    }
    for (const OpTiming& other : point->others) {
      if (beats(other))
        point->flags.push_back(fmt::format("threshold: {:.0f}% slower than {}", excess(other), other.route));
    }
  }
}

std::string ops_table(const OpSeries& series) {
  std::string text = fmt::format("{}{}\n{:>6} {:>11} {:>8} {:>8} {:>8}  {}\n", series.name,
                                 series.cold ? "" : " (too small to leave the cache)", "rows", "µs", "GB/s", "TFLOP/s",
                                 "ceiling", "route");
  for (const OpPoint& point : series.points) {
    text += fmt::format("{:>6} {:>11.1f} {:>8.1f} {:>8.3f} {:>7.0f}%  {}", point.rows, 1000 * point.ms,
                        point.bytes_per_second / 1e9, point.flops_per_second / 1e12, 100 * point.ceiling_share,
                        point.route);
    for (const OpTiming& other : point.others) text += fmt::format("  ({} {:.1f})", other.route, 1000 * other.ms);
    for (const std::string& flag : point.flags) text += fmt::format("  ! {}", flag);
    text += '\n';
  }
  return text;
}

}  // namespace nibble
