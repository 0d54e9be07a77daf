// One operator, timed over widths with a cold cache.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/progress.h"
#include "selftest/suite.h"

namespace nibble {

struct OpSweep {
  std::string op;          // "linear", "swiglu", "attention" or "deltanet".
  std::vector<int> shape;  // As `describe` prints it: rows and columns, or two counts of heads and a head's size.
  Format format = Format::kGqh4;
  int depth = 0;  // Positions before the rows.
  RowKind kind = RowKind::kDecode;
  std::vector<int> widths;  // Ascending.
  int rounds = 9;
  bool all_routes = false;  // Time every route that can serve at every width, not only beside a threshold.
  bool null_arm = false;    // Time the chosen route twice, with weights of its own, to show the noise.
  BackendOptions options;
};

struct OpTiming {
  int rows = 0;
  std::string route;
  double ms = 0;  // The median over the rounds, and then the quartiles.
  double low_ms = 0;
  double high_ms = 0;
};

struct OpPoint : OpTiming {
  double bytes_per_second = 0;  // Of weights, cache or state, which any route must move.
  double flops_per_second = 0;
  double ceiling_share = 0;  // Of bandwidth or of arithmetic, whichever is nearer.
  std::vector<OpTiming> others;
  std::vector<std::string> flags;
};

struct OpSeries {
  std::string name;
  bool cold = true;  // False for an operator so small that all its copies fit the cache.
  std::vector<OpPoint> points;
};

// Throws InvalidInput for a sweep that makes no sense, before any work.
void check_sweep(const OpSweep& sweep);

OpSeries sweep_op(const OpSweep& sweep, const selftest::BackendFactory& make, const Ceilings& ceilings,
                  const Progress& progress = {});

// Flags a width that is slower than a wider one, dearer per row than the one before, or faster on another route.
// The points ascend in width. Quartiles are compared, so noise seldom raises a flag.
void flag_points(std::vector<OpPoint>& points);

std::string ops_table(const OpSeries& series);

// Time over width on logarithmic axes.
std::string ops_plot(const std::vector<OpSeries>& series, const std::string& title);

}  // namespace nibble
