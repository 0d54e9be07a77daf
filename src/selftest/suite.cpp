#include "selftest/suite.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "core/error.h"
#include "selftest/cases.h"
#include "selftest/expected_routes.h"

namespace nibble::selftest {
namespace {

constexpr int kWidestPrompt = 2048;  // Thresholds are looked for up to here.

using RouteNames = std::set<std::string_view>;

// Empty for a case that the back end refuses. Under the default options, running it then reports why.
std::vector<Call> calls_if_served(const Case& test) {
  try {
    return planned_calls(test);
  } catch (const InvalidInput&) {
    return {};
  }
}

// Returns whether any route was new.
bool note_routes(const Case& test, RouteNames& reached) {
  const size_t before = reached.size();
  for (const Call& call : calls_if_served(test)) reached.insert(call.route->name);
  return reached.size() > before;
}

Scale scale_of(const std::string& backend) {
  std::set<int> thresholds;
  for (const ExpectedRoute& route : expected_routes(backend)) {
    if (route.kind == RowKind::kPrompt && route.last_rows != kAnyWidth) thresholds.insert(route.last_rows);
  }
  return {backend == "cuda", {thresholds.begin(), thresholds.end()}};
}

// Operator, kind of row and width.
using Width = std::tuple<std::string_view, RowKind, int>;

void find_thresholds(const Case& test, const Call& call, std::set<Width>& thresholds) {
  const Op& op = test.program.ops[call.op];
  const Route* previous = &test.backend->route(op, call.kind, 1);
  for (int rows = 2; rows <= (call.kind == RowKind::kDecode ? kMaxDecodeRows : kWidestPrompt); ++rows) {
    const Route* route = &test.backend->route(op, call.kind, rows);
    if (route != previous) thresholds.emplace(op_name(op), call.kind, rows - 1);
    previous = route;
  }
}

}  // namespace

Suite make_suite(const std::string& backend, const BackendFactory& make) {
  const Scale scale = scale_of(backend);
  std::vector<Case> cases;
  for (const auto add : {add_token_cases, add_linear_cases, add_mixer_cases, add_drafting_cases, add_chain_cases})
    add(scale, cases);

  const std::shared_ptr<const Backend> standard = make({});
  std::vector<RouteNames> reached(cases.size());
  RouteNames reached_by_any;
  for (size_t i = 0; i < cases.size(); ++i) {
    cases[i].backend = standard;
    note_routes(cases[i], reached[i]);
    reached_by_any.insert(reached[i].begin(), reached[i].end());
  }

  Suite suite{backend, cases};
  const auto add_variants = [&](std::string_view label, const BackendOptions& options) {
    std::shared_ptr<const Backend> variant;
    try {
      variant = make(options);
    } catch (const InvalidInput&) {
      return;  // The back end has no such option, and so no route for it.
    }
    for (size_t i = 0; i < cases.size(); ++i) {
      Case test = cases[i];
      test.backend = variant;
      test.variant = label;
      const auto listed = [&](const Call& call) { return !expected_routes(backend, test, call).empty(); };
      if (!note_routes(test, reached[i]) && std::ranges::none_of(calls_if_served(test), listed)) continue;
      test.name += fmt::format("/{}", label);
      reached_by_any.insert(reached[i].begin(), reached[i].end());
      suite.cases.push_back(std::move(test));
    }
  };
  add_variants("a16", {.activations = Activations::k16});
  add_variants("a8", {.activations = Activations::k8});
  add_variants("a4", {.activations = Activations::k4});
  add_variants("kv8", {.kv_bits = 8});
  for (const Route& route : standard->routes()) {
    const std::string name(route.name);
    if (!reached_by_any.contains(name)) add_variants(name, {.forced_route = name, .armed_routes = {name}});
  }
  return suite;
}

std::vector<std::string> find_gaps(const Suite& suite) {
  RouteNames reached;
  std::set<Width> tested;
  std::set<Width> thresholds;
  for (const Case& test : suite.cases) {
    if (test.judge == Judge::kInvariance) continue;  // A route can be wrong in the same way at every width.
    std::set<std::pair<int, RowKind>> scanned;
    for (const Call& call : calls_if_served(test)) {
      reached.insert(call.route->name);
      if (!test.variant.empty()) continue;
      tested.emplace(call.route->op, call.kind, call.rows);
      if (scanned.emplace(call.op, call.kind).second) find_thresholds(test, call, thresholds);
    }
  }

  std::vector<std::string> gaps;
  for (const Route& route : suite.cases.front().backend->routes()) {
    if (!reached.contains(route.name)) gaps.push_back(fmt::format("route {} has no case", route.name));
  }
  std::set<Width> listed;
  for (const ExpectedRoute& route : expected_routes(suite.backend))
    listed.emplace(route.op(), route.kind, route.last_rows);
  for (const auto& [op, kind, rows] : thresholds) {
    const std::string threshold = fmt::format("the threshold of {} after {} {} rows", op, rows, kind_name(kind));
    if (!listed.contains({op, kind, rows})) {
      gaps.push_back(threshold + " is not in selftest/expected_routes.cpp");
    } else if (!tested.contains({op, kind, rows}) || !tested.contains({op, kind, rows + 1})) {
      gaps.push_back(threshold + " lacks a case on one side");
    }
  }
  return gaps;
}

std::vector<Use> uses(const Suite& suite, const Case& test) {
  std::map<std::tuple<int, RowKind, std::string_view>, Use> found;
  for (const Call& call : calls_if_served(test)) {
    const Use first{&test.program.ops[call.op], call.kind, call.route->name};
    Use& use = found.try_emplace({call.op, call.kind, first.route}, first).first->second;
    use.widths.insert(call.rows);
    for (const ExpectedRoute& route : expected_routes(suite.backend, test, call)) {
      use.at_threshold |= route.name == use.route && route.last_rows == call.rows;
    }
  }
  std::vector<Use> result;
  result.reserve(found.size());
  for (auto& [key, use] : found) result.push_back(std::move(use));
  return result;
}

}  // namespace nibble::selftest
