#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "formats/ggml.h"
#include "formats/gqh.h"
#include "selftest/cases.h"
#include "selftest/ingredients.h"

namespace nibble::selftest {
namespace {

using enum Format;
using enum RowKind;
using enum Linear::Epilogue;

constexpr int kSamples = 67;  // A prime above the widest decode batch: no tile repeats another.

struct Layer {
  std::vector<Segment> segments;
  int cols = 0;
  Linear::Epilogue epilogue = kStore;
  bool norm = false;
  bool bias = false;
};

Case dense(std::string name, const Layer& layer, std::vector<Step> steps) {
  Case test{.name = std::move(name), .samples = kSamples, .steps = std::move(steps)};
  const Tensor in = test.program.tensor(layer.cols, true);
  Linear& linear = add_linear(test.program, in, layer.segments, layer.epilogue);
  if (layer.norm) linear.norm = random_norm(layer.cols);
  if (layer.bias) linear.bias = noise(3, linear.out.cols * (layer.epilogue == kSwiGlu ? 2 : 1), 0, 1);
  test.inputs.push_back(noise_input(in, layer.norm ? 3 : 1));
  if (layer.epilogue == kAdd) test.inputs.push_back(noise_input(linear.out));
  return test;
}

// Sample k is a signed power of two in column k, so the output is column k of the matrix.
Case one_hot(std::string name, const Segment& segment, int cols, RowKind kind, const std::vector<int>& widths) {
  Case test = dense(std::move(name), {{segment}, cols}, {});
  test.judge = Judge::kOneHot;
  test.samples = cols;
  test.inputs[0].fill = [](int sample, std::span<float> row) {
    std::ranges::fill(row, 0.0F);
    row[sample] = std::ldexp(sample % 3 ? 1.0F : -1.0F, sample % 5 - 2);
  };
  for (const int rows : widths) {
    for (int col = 0; col < cols; col += rows) test.steps.push_back({kind, {{.rows = rows, .text = col}}});
  }
  return test;
}

// Real activations have a few channels far above the rest, and some tokens lie beyond the range of float16.
void fill_with_outliers(int sample, std::span<float> row) {
  constexpr float kMagnitudes[] = {1, 1e-3F, 30, 1e5F, 1, 1e-7F};
  fill_noise(sample, row);
  if (sample % 4 != 0) {
    for (const size_t channel : {size_t{5}, row.size() / 2 + 17, row.size() - 1}) row[channel] *= 300;
  }
  for (float& value : row) value *= sample == 9 ? 0 : kMagnitudes[sample % std::size(kMagnitudes)];
}

// A width for each tile size, or for a few tiles and a remainder.
std::vector<Step> at_some_widths(const Scale& scale, RowKind kind) {
  return kind == kDecode ? at_widths(kind, {1, 61, 7, 27, 13}) : at_widths(kind, {scale.pick(70, 300), 3, 37});
}

void add_format_cases(const Scale& scale, const FormatInfo& format, RowKind kind, std::vector<Case>& cases) {
  const auto name = [&](std::string_view probe) {
    return fmt::format("linear/{}/{}/{}", probe, format.name, kind_name(kind));
  };
  const auto of = [&](int rows) { return Segment{format.format, rows}; };
  const std::vector<Step> some = at_some_widths(scale, kind);
  const bool decode = kind == kDecode;

  const std::vector<int> sweeps = !decode       ? std::vector{200}
                                  : scale.large ? std::vector{8, 16, 32, 64}
                                                : std::vector{7};
  cases.push_back(one_hot(name("one-hot"), of(scale.pick(40, 144)), scale.pick(768, 1280), kind, sweeps));
  const int widest = scale.pick(129, format.format == kGqh4 ? 1025 : 257);  // The thresholds come on top.
  cases.push_back(dense(name("widths"), {{of(scale.pick(36, 400))}, scale.pick(768, 2304)},
                        decode ? at_every_decode_width() : at_ragged_widths(scale, widest)));
  cases.back().quick = format.format == kGqh4;

  cases.push_back(dense(name("outliers"), {{of(48)}, 768}, some));
  cases.back().inputs[0].fill = fill_with_outliers;
  cases.push_back(dense(name("add"), {{of(scale.pick(36, 1000))}, 768, kAdd, false, true}, some));
  const Segment half = of(scale.pick(36, 200));
  cases.push_back(dense(name("swiglu"), {{half, half}, 768, kSwiGlu, true}, some));
  cases.back().quick = true;

  cases.push_back(dense(name("one-block"), {{of(100)}, std::max(format.block_weights, 32)}, some));
  for (const int cols : {96, 576}) {
    if (cols % format.block_weights != 0) continue;
    cases.push_back(dense(name(fmt::format("cols-{}", cols)), {{of(100)}, cols, kStore, true, true}, some));
    cases.back().quick = format.format == kQ8_0;
  }
}

// A row of zeros, and one whose largest turned value rounds past 127 steps unless its step allows for every rounding.
void plant_q8_0_extremes(uint8_t* rows, int64_t row_bytes) {
  std::fill_n(rows, 2 * row_bytes, 0);
  const Q8_0::Block block{Half::from(1.5F), {0, -123, -123, 0, 0, -123, -14, -123, 0, -123, -14, 0, -123}};
  std::memcpy(rows + row_bytes, &block, sizeof block);
}

// A row of zeros, and one of small blocks beside the largest d, whose factors are all zero.
void plant_gqh4_extremes(uint8_t* rows, int64_t row_bytes) {
  std::fill_n(rows, row_bytes + sizeof(Gqh4::Block), 0);
  for (int64_t first = 0; first < row_bytes; first += sizeof(Gqh4::Block)) {
    rows[row_bytes + first] = E4m3::from(first == 0 ? 448 : 0x1p-8F).bits;
  }
}

// The widest grids have levels that 8-bit integers round to zero, and tiny scales vanish in float16.
void add_range_cases(RowKind kind, std::vector<Case>& cases) {
  const auto add = [&](std::string_view probe, const Segment& segment) {
    cases.push_back(one_hot(fmt::format("linear/{}/{}/{}", probe, info(segment.format).name, kind_name(kind)), segment,
                            768, kind, {kind == kDecode ? 64 : 256}));
  };
  for (const Format format : {kGqh4, kGqh3, kGqh2H}) {
    for (uint8_t grid = 0; grid < 12; ++grid) add(fmt::format("grid-{}", grid), {format, 8, grid});
  }
  for (const Format format : {kGqh4, kNvfp4, kMxfp4, kBf16}) add("tiny", {format, 8, 11, 1.3e-5F});
  // Block scales at both ends of float16.
  add("tiny", {kIq3S, 8, 0, 1e-3F});
  add("huge", {kIq3S, 8, 0, 1e8F});
  add("tiny-narrow-grid", {kGqh4, 8, 3, 1.3e-5F});
  add("extremes", {.format = kQ8_0, .rows = 8, .edit = plant_q8_0_extremes});
  add("extremes", {.format = kGqh4, .rows = 8, .edit = plant_gqh4_extremes});
  for (const Format format : {kNvfp4, kFp8}) add("other-scales", {.format = format, .rows = 40, .other_scales = true});
}

void add_mixed_cases(const Scale& scale, RowKind kind, std::vector<Case>& cases) {
  const auto add = [&](std::string_view probe, const Layer& layer) -> Case& {
    return cases.emplace_back(
        dense(fmt::format("linear/{}/{}", probe, kind_name(kind)), layer, at_some_widths(scale, kind)));
  };
  const int rows = scale.pick(48, 1000);
  const Segment fp8{.format = kFp8, .rows = 100, .other_scales = true};
  add("segments/gqh", {{{kGqh4, rows, 2}, {kGqh3, 64, 4}, {kQ8_0, 48}, {kQ8_0, 48}}, 768, kStore, true}).quick = true;
  add("segments/stock", {{{kQ4K, 100}, {kQ6K, 24}, {kIq4Xs, 40}}, 768, kStore, true, true});
  add("segments/codebooks", {{{kIq2S, 100}, {kIq3S, 24}, {kIq2Xs, 40}, {kIq3Xxs, 40}}, 768, kStore, true});
  add("segments/floats", {{fp8, {kNvfp4, 32}, {kBf16, 3}, {kF32, 3}}, 768, kStore, false, true});
  add("segments/add", {{{kGqh2C, 48}, {kGqh4, 100, 9}}, 768, kAdd, true}).quick = true;
  add("swiglu/two-grids", {{{kGqh3, rows, 3}, {kGqh3, rows, 5, 2}}, 768, kSwiGlu, true}).quick = true;
  add("swiglu/wide-grid", {{{kGqh4, 100, 6}, {kGqh4, 100, 11}}, 768, kSwiGlu});
  add("swiglu/two-formats", {{{kGqh3, 100}, {kQ5K, 100}}, 768, kSwiGlu, true, true});
  add("swiglu/floats", {{fp8, {kNvfp4, 100}}, 768, kSwiGlu, true});
  if (kind == kPrompt) {
    // Inputs beyond 3 clip, and under the coarser calibration the scales of runs are subnormal.
    const Segment clipping{.format = kNvfp4, .rows = 100, .input_scale = 3.0F / 2688};
    const Segment coarse{.format = kNvfp4, .rows = 100, .other_scales = true, .input_scale = 32};
    const Segment plain{.format = kNvfp4, .rows = 100, .input_scale = 8.0F / 2688};
    add("calibrated/clipping", {{clipping, clipping}, 768, kSwiGlu});
    add("calibrated/coarse", {{coarse}, 768, kStore, false, true});
    add("calibrated/two-scales", {{plain, {kNvfp4, 100, 0, 1, false, 5.0F / 2688}}, 768, kSwiGlu, true});
    add("calibrated/segments", {{plain, {kBf16, 48}}, 768, kStore, true}).quick = true;
    if (scale.large) {
      Segment tall = plain;
      tall.rows = 9000;
      add("calibrated/many-rows", {{tall, tall}, 576, kSwiGlu});
      const std::vector<Step> ragged = at_widths(kind, {767, 513, 1025, 1});
      cases.push_back(dense("linear/calibrated/add/prompt", {{tall}, 1280, kAdd}, ragged));
    }
  }
  add("one-row", {{{kQ8_0, 1}}, 768});
  add("outliers/norm", {{{kGqh4, 48}}, 768, kStore, true}).inputs[0].fill = fill_with_outliers;
  add("long-rows", {{{kGqh4, scale.pick(8, 144)}}, 17408, kAdd});
  if (!scale.large) return;
  add("many-rows/store", {{{kQ6K, 40001}}, 768, kStore, true});
  add("many-rows/swiglu", {{{kGqh3, 17408, 3}, {kGqh3, 17408, 4}}, 1280, kSwiGlu, true});
  add("many-rows/add", {{{kGqh4, 5120}}, 6144, kAdd}).quick = true;
  add("many-rows/segments", {{{kGqh4, 10240}, {kGqh4, 6144, 2}, {kQ8_0, 48}, {kQ8_0, 48}}, 2048, kStore, true});
}

void add_invariance_cases(const Scale& scale, RowKind kind, std::vector<Case>& cases) {
  const auto add = [&](std::string_view probe, const Layer& layer) {
    cases.push_back(dense(fmt::format("invariance/linear/{}/{}", probe, kind_name(kind)), layer,
                          kind == kDecode ? at_every_decode_width() : at_ragged_widths(scale, scale.pick(129, 513))));
    cases.back().judge = Judge::kInvariance;
    cases.back().quick = probe == "bf16";
  };
  for (const FormatInfo& format : all_formats()) {
    add(format.name, {{{format.format, scale.pick(9, 200)}}, scale.pick(512, 2304), kStore, true});
  }
  add("calibrated", {{{.format = kNvfp4, .rows = scale.pick(9, 200), .input_scale = 8.0F / 2688}}, 768, kStore, true});
  add("segments", {{{kGqh4, scale.pick(9, 600)}, {kGqh3, 64, 4}, {kQ8_0, 48}}, 768, kStore, true, true});
  add("add", {{{kGqh4, scale.pick(9, 2560)}}, scale.pick(768, 6144), kAdd});
  add("swiglu", {{{kGqh3, scale.pick(9, 4000)}, {kGqh4, scale.pick(9, 4000)}}, scale.pick(768, 5120), kSwiGlu, true});
}

}  // namespace

void add_linear_cases(const Scale& scale, std::vector<Case>& cases) {
  for (const RowKind kind : {kDecode, kPrompt}) {
    for (const FormatInfo& format : all_formats()) add_format_cases(scale, format, kind, cases);
    add_range_cases(kind, cases);
    add_mixed_cases(scale, kind, cases);
    add_invariance_cases(scale, kind, cases);
  }
}

}  // namespace nibble::selftest
