#include "selftest/case.h"

#include <algorithm>

namespace nibble::selftest {

int Step::rows() const {
  int count = 0;
  for (const Part& part : parts) count += part.rows;
  return count;
}

int Step::outputs() const {
  int count = 0;
  for (const Part& part : parts) count += kind == RowKind::kDecode ? part.rows : part.outputs;
  return count;
}

std::vector<Call> planned_calls(const Case& test, const Step& step) {
  std::vector<Call> calls;
  const int select = select_index(test.program);
  for (int op = 0; op < std::ssize(test.program.ops); ++op) {
    const RowKind kind = op > select ? RowKind::kDecode : step.kind;
    const int rows = op >= select ? step.outputs() : step.rows();
    if (rows > 0 && runs_in(test.program, op, step))
      calls.push_back({op, kind, rows, &test.backend->route(test.program.ops[op], kind, rows)});
  }
  return calls;
}

std::vector<Call> planned_calls(const Case& test) {
  std::vector<Call> calls;
  for (const Step& step : test.steps) std::ranges::copy(planned_calls(test, step), std::back_inserter(calls));
  return calls;
}

bool runs_in(const Program& program, int op, const Step& step) { return step.drafts == (op >= program.model_ops()); }

bool has_mixer(const Program& program) {
  return std::ranges::any_of(program.ops, [](const Op& op) {
    return std::holds_alternative<Attention>(op) || std::holds_alternative<DeltaNet>(op);
  });
}

}  // namespace nibble::selftest
