#include "ops/describe.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace nibble {
namespace {

std::string describe_linear(const Linear& linear) {
  int64_t rows = 0;
  std::vector<std::string_view> formats;
  for (const SharedWeight& segment : linear.segments) {
    rows += segment->rows();
    const std::string_view format = info(segment->format).name;
    if (std::ranges::count(formats, format) == 0) formats.push_back(format);
  }
  const std::string_view name = linear.epilogue == Linear::Epilogue::kSwiGlu ? "swiglu"
                                : linear.epilogue == Linear::Epilogue::kAdd  ? "linear-add"
                                                                             : "linear";
  return fmt::format("{} {}x{} {}", name, rows, linear.in.cols, fmt::join(formats, "+"));
}

}  // namespace

std::string describe(const Op& op) {
  if (const auto* linear = std::get_if<Linear>(&op)) return describe_linear(*linear);
  if (const auto* attention = std::get_if<Attention>(&op)) {
    return fmt::format("attention {}x{}x{}", attention->heads, attention->kv_heads, attention->head_size);
  }
  if (const auto* net = std::get_if<DeltaNet>(&op)) {
    return fmt::format("deltanet {}x{}x{}", net->value_heads, net->key_heads, net->key_size);
  }
  return std::string(op_name(op));
}

int select_index(const Program& program) {
  const auto selects = [](const Op& op) { return std::holds_alternative<Select>(op); };
  return static_cast<int>(std::find_if(program.ops.begin(), program.ops.begin() + program.model_ops(), selects) -
                          program.ops.begin());
}

}  // namespace nibble
