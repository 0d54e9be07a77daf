// Nothing here fuses a multiplication with an addition, so every instruction set gives the same bits.
#include "formats/scale_search.h"

#include <cmath>
#include <limits>
#include <span>

// These add nothing that plain float arithmetic uses.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
#endif
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "formats/scale_search.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace nibble::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
constexpr hn::CappedTag<float, kLanes> kTag;
using Vec = hn::Vec<decltype(kTag)>;

Vec all(float value) { return hn::Set(kTag, value); }
Vec load(const Lanes& lanes, size_t lane) { return hn::LoadU(kTag, &lanes[lane]); }
void store(Vec values, Lanes& lanes, size_t lane) { hn::StoreU(values, kTag, &lanes[lane]); }
Vec square(Vec values) { return hn::Mul(values, values); }

// Adding a number whose last place is the wanted spacing rounds to that spacing.
Vec nearest_storable(Vec factor, const Storable& storable) {
  const Vec binade = hn::And(factor, all(std::numeric_limits<float>::infinity()));
  const Vec spacing = hn::Max(hn::Mul(binade, all(1.0F / (1 << storable.mantissa_bits))), all(storable.spacing));
  const Vec aligner = hn::Mul(spacing, all(0x1.8p23F));
  const Vec aligned = hn::Sub(hn::Add(hn::Sub(factor, all(storable.origin)), aligner), aligner);
  return hn::Clamp(hn::Add(aligned, all(storable.origin)), all(storable.least), all(storable.most));
}

Vec nearest_integer(Vec scaled, const Levels& levels) {
  return hn::Round(hn::Clamp(scaled, all(levels.values.front()), all(levels.values.back())));
}

// Σ_{k < count} factors[k] · values[k], added to `sum`.
HWY_INLINE Vec add_feedback(Vec sum, const float* factors, const Vec* values, int count) {
  for (int k = 0; k < count; ++k) sum = hn::Add(sum, hn::Mul(all(factors[k]), values[k]));
  return sum;
}

// Rounds a group's weights in turn under the tile's metric, and returns their cost in units of the scale.
// round(i, aim) gives the level of weight i.
HWY_INLINE Vec round_with_feedback(const Tile& tile, size_t lane, Vec inverse, Vec offset, const auto& round) {
  Vec errors[kMaxGroup];
  Vec sum = all(0);
  for (int i = 0; i < tile.group; ++i) {
    const Vec scaled = hn::Mul(hn::Add(load(tile.weights[i], lane), offset), inverse);
    const Vec aim = add_feedback(scaled, tile.metric.feedback(i), errors, i);
    const Vec level = round(i, aim);
    errors[i] = hn::Sub(scaled, level);
    sum = hn::Add(sum, hn::Mul(all(tile.metric.importance[i]), square(hn::Sub(aim, level))));
  }
  return sum;
}

// The error of groups under a scale and an offset, where `nearest` rounds to a level.
template <bool kMagnitudes, typename Nearest>
HWY_INLINE Vec rounding_error(const Tile& tile, size_t lane, Vec scale, Vec offset, const Nearest& nearest) {
  const Vec inverse = hn::Div(all(1), scale);
  if (tile.metric) {
    const auto round = [&](int /*i*/, Vec aim) HWY_ATTR {
      return kMagnitudes ? hn::CopySignToAbs(nearest(hn::Abs(aim)), aim) : nearest(aim);
    };
    return hn::Mul(round_with_feedback(tile, lane, inverse, offset, round), square(scale));
  }
  Vec sum = all(0);
  for (int i = 0; i < tile.group; ++i) {
    const Vec weight = load(tile.weights[i], lane);
    const Vec scaled = hn::Mul(kMagnitudes ? hn::Abs(weight) : hn::Add(weight, offset), inverse);
    sum = hn::Add(sum, square(hn::Sub(scaled, nearest(scaled))));
  }
  return hn::Mul(sum, square(scale));
}

struct IntegerError {
  const Levels& levels;

  Vec operator()(Vec scaled) const { return nearest_integer(scaled, levels); }
  Vec operator()(const Tile& tile, size_t lane, Vec scale, Vec offset) const {
    return rounding_error<false>(tile, lane, scale, offset, *this);
  }
};

// Over the last kCount levels: all of a table, or the magnitudes of a symmetric one.
template <int kCount, bool kSymmetric>
struct TableError {
  float values[kCount];
  float borders[kCount - 1];

  explicit TableError(const Levels& levels) {
    for (int rank = 0; rank < kCount; ++rank) values[rank] = std::span(levels.values).last(kCount)[rank];
    for (int rank = 1; rank < kCount; ++rank) borders[rank - 1] = (values[rank - 1] + values[rank]) / 2;
  }
  HWY_INLINE Vec operator()(Vec scaled) const {
    Vec level = all(values[0]);
#pragma GCC unroll 16
    for (int rank = 1; rank < kCount; ++rank) {
      level = hn::IfThenElse(hn::Gt(scaled, all(borders[rank - 1])), all(values[rank]), level);
    }
    return level;
  }
  Vec operator()(const Tile& tile, size_t lane, Vec scale, Vec offset) const {
    return rounding_error<kSymmetric>(tile, lane, scale, offset, *this);
  }
};

Vec importance_of(const Tile& tile, int weight) { return all(tile.metric ? tile.metric.importance[weight] : 1); }

// The error if every weight became zero.
Vec energy(const Tile& tile, const Levels& levels, size_t lane) {
  if (tile.metric && levels.kind != Levels::Kind::kCodebook) {
    return round_with_feedback(tile, lane, all(1), all(0), [](int, Vec) HWY_ATTR { return all(0); });
  }
  Vec sum = all(0);
  for (int i = 0; i < tile.group; ++i) {
    sum = hn::Add(sum, hn::Mul(importance_of(tile, i), square(load(tile.weights[i], lane))));
  }
  return sum;
}

// With x a vector, c a row and s the scale, |x - sc|² is |x|² + 2s(s|c|²/2 - x·c). The bracket is the cost of a match.
HWY_INLINE Vec match_cost(const Tile& tile, size_t lane, int match, Vec scale) {
  return hn::Sub(hn::Mul(scale, all(tile.half_norms[match])), load(tile.matches[match], lane));
}

struct CodebookError {
  const Levels& levels;

  Vec operator()(const Tile& tile, size_t lane, Vec scale, Vec /*offset*/) const {
    const int rows = levels.codebook_rows();
    const auto cheaper = [&](int match) HWY_ATTR {
      return hn::Min(match_cost(tile, lane, match, scale), match_cost(tile, lane, match + 1, scale));
    };
    Vec sum = all(0);
    for (int first = 0; first < std::ssize(tile.matches); first += rows) {
      Vec least = all(std::numeric_limits<float>::max());
      for (int match = first; match < first + rows; match += 4) {
        least = hn::Min(least, hn::Min(cheaper(match), cheaper(match + 2)));
      }
      sum = hn::Add(sum, least);
    }
    return hn::Add(energy(tile, levels, lane), hn::Mul(hn::Add(scale, scale), sum));
  }
};

template <typename Error>
Fit search(const Tile& tile, const Levels& levels, const Storable& storable, const Window& window, const Guess& guess,
           const Error& error_of) {
  Fit fit;
  for (size_t lane = 0; lane < kLanes; lane += hn::Lanes(kTag)) {
    const Vec unit = load(guess.unit, lane);
    const Vec offset_unit = load(guess.offset_unit, lane);
    const Vec centre = hn::Div(load(guess.scale, lane), unit);
    const Vec step = hn::Max(hn::Mul(hn::Abs(centre), all(window.step)), all(storable.spacing));
    Vec best_factor = all(0);
    Vec best_offset_factor = all(0);
    Vec best_error = storable.least > 0 ? all(std::numeric_limits<float>::max()) : energy(tile, levels, lane);
    const auto consider = [&](Vec factor, Vec offset_factor) HWY_ATTR {
      const Vec error = error_of(tile, lane, hn::Mul(factor, unit), hn::Mul(offset_factor, offset_unit));
      const auto better = hn::Lt(error, best_error);
      best_error = hn::IfThenElse(better, error, best_error);
      best_factor = hn::IfThenElse(better, factor, best_factor);
      best_offset_factor = hn::IfThenElse(better, offset_factor, best_offset_factor);
    };
    for (int position = -window.reach; position <= window.reach; ++position) {
      const Vec size = hn::Max(hn::Add(hn::Abs(centre), hn::Mul(step, all(position))), all(storable.spacing));
      const Vec factor = nearest_storable(hn::CopySign(size, centre), storable);
      if (window.offset_reach == 0) {
        consider(factor, all(0));
        if (window.both_signs) consider(nearest_storable(hn::Neg(factor), storable), all(0));
        continue;
      }
      const Vec half_range = hn::Mul(hn::Mul(factor, unit), all(levels.values.back() / 2));
      const Vec centred = hn::Div(hn::Sub(half_range, load(guess.middle, lane)), offset_unit);
      for (int shift = -window.offset_reach; shift <= window.offset_reach; ++shift) {
        consider(factor, nearest_storable(hn::Add(centred, all(shift)), storable));
      }
    }
    store(best_factor, fit.factor, lane);
    store(best_offset_factor, fit.offset_factor, lane);
    store(best_error, fit.error, lane);
  }
  return fit;
}

Fit search_scales(const Tile& tile, const Levels& levels, const Storable& storable, const Window& window,
                  const Guess& guess) {
  const auto with = [&](const auto& error) HWY_ATTR { return search(tile, levels, storable, window, guess, error); };
  if (levels.kind == Levels::Kind::kIntegers) return with(IntegerError{levels});
  if (levels.kind == Levels::Kind::kCodebook) return with(CodebookError{levels});
  if (levels.kind == Levels::Kind::kTable) return with(TableError<16, false>(levels));
  if (levels.values.size() == 16) return with(TableError<8, true>(levels));
  if (levels.values.size() == 8) return with(TableError<4, true>(levels));
  return with(TableError<2, true>(levels));
}

void aim_tile(const Lanes* weights, const Lanes* carried, const Lanes* errors, const ErrorMetric& metric, int first,
              Tile& tile) {
  constexpr int kTogether = 8;  // Independent sums, to hide the latency of adding.
  for (size_t lane = 0; lane < kLanes; lane += hn::Lanes(kTag)) {
    Vec shifts[kMaxGroup];  // Negated.
    for (int top = 0; top < tile.group; top += kTogether) {
      const int row = first + top;
      Vec sums[kTogether];
#pragma GCC unroll 8
      for (int i = 0; i < kTogether; ++i) sums[i] = load(carried[row + i], lane);
      for (int k = 0; k < first; ++k) {
        const Vec error = load(errors[k], lane);
#pragma GCC unroll 8
        for (int i = 0; i < kTogether; ++i)
          sums[i] = hn::Add(sums[i], hn::Mul(all(metric.feedback(row + i)[k]), error));
      }
#pragma GCC unroll 8
      for (int i = 0; i < kTogether; ++i) shifts[top + i] = sums[i];
    }
    for (int i = 0; i < tile.group; ++i) {
      shifts[i] = hn::Neg(add_feedback(shifts[i], metric.feedback(first + i) + first, shifts, i));
      store(hn::Sub(load(weights[first + i], lane), shifts[i]), tile.weights[i], lane);
    }
  }
}

// Of the vector that starts at weight `first`, with each row.
template <bool kEvenSigns>
void match_vector(const Levels& codebook, const Tile& tile, size_t lane, int first, Lanes* matches) {
  Vec sizes[kVectorWeights];
  Vec signs = all(1);
  for (int i = 0; i < kVectorWeights; ++i) {
    const Vec weight = load(tile.weights[first + i], lane);
    sizes[i] = hn::Mul(hn::Abs(weight), importance_of(tile, first + i));
    signs = hn::Xor(signs, hn::And(weight, hn::SignBit(kTag)));
  }
  // With an odd number of negative weights, the one that contributes least must take the wrong sign.
  const Vec penalty = hn::Sub(all(1), signs);
  const int rows = codebook.codebook_rows();
  const float* const magnitudes = codebook.values.data();
  for (int row = 0; row < rows; ++row) {
    Vec sum = hn::Mul(sizes[0], all(magnitudes[row]));
    Vec least = sum;
#pragma GCC unroll 8
    for (int i = 1; i < kVectorWeights; ++i) {
      const Vec product = hn::Mul(sizes[i], all(magnitudes[i * rows + row]));
      sum = hn::Add(sum, product);
      least = hn::Min(least, product);
    }
    store(kEvenSigns ? hn::Sub(sum, hn::Mul(least, penalty)) : sum, matches[row], lane);
  }
}

void match_codebook(const Levels& codebook, Tile& tile) {
  const int rows = codebook.codebook_rows();
  tile.matches.resize(tile.group / kVectorWeights * rows);
  tile.half_norms.resize(tile.matches.size());
  const auto match = codebook.even_signs ? match_vector<true> : match_vector<false>;
  for (int first = 0, at = 0; first < tile.group; first += kVectorWeights, at += rows) {
    for (size_t lane = 0; lane < kLanes; lane += hn::Lanes(kTag)) match(codebook, tile, lane, first, &tile.matches[at]);
    for (int row = 0; row < rows; row += hn::Lanes(kTag)) {
      Vec sum = all(0);
      for (int i = 0; i < kVectorWeights; ++i) {
        const Vec magnitudes = hn::LoadU(kTag, &codebook.values[i * rows + row]);
        sum = hn::Add(sum, hn::Mul(importance_of(tile, first + i), square(magnitudes)));
      }
      hn::StoreU(hn::Mul(sum, all(0.5F)), kTag, &tile.half_norms[at + row]);
    }
  }
}

Vec nearest_row(const Tile& tile, const Levels& codebook, size_t lane, int vector, Vec scale) {
  const int rows = codebook.codebook_rows();
  Vec best = all(0);
  Vec least = all(std::numeric_limits<float>::max());
  Vec index = all(0);
  for (int match = vector * rows; match < (vector + 1) * rows; ++match, index = hn::Add(index, all(1))) {
    const Vec cost = match_cost(tile, lane, match, scale);
    best = hn::IfThenElse(hn::Lt(cost, least), index, best);
    least = hn::Min(least, cost);
  }
  return best;
}

Vec nearest_rank(Vec scaled, const Levels& levels) {
  const std::vector<float>& values = levels.values;
  if (levels.kind == Levels::Kind::kIntegers) return hn::Sub(nearest_integer(scaled, levels), all(values.front()));
  Vec rank = all(0);
  for (size_t above = 1; above < values.size(); ++above) {
    rank = hn::MaskedAddOr(rank, hn::Gt(scaled, all((values[above - 1] + values[above]) / 2)), rank, all(1));
  }
  return rank;
}

Ranks round_tile(const Tile& tile, const Levels& levels, const Lanes& scales, const Lanes& offsets) {
  constexpr hn::RebindToSigned<decltype(kTag)> kIntegers;
  const bool codebook = levels.kind == Levels::Kind::kCodebook;
  Ranks ranks;
  for (size_t lane = 0; lane < kLanes; lane += hn::Lanes(kTag)) {
    const Vec scale = load(scales, lane);
    const Vec inverse = hn::IfThenZeroElse(hn::Eq(scale, all(0)), hn::Div(all(1), scale));
    if (tile.metric && !codebook) {
      round_with_feedback(tile, lane, inverse, load(offsets, lane), [&](int i, Vec aim) HWY_ATTR {
        const auto rank = hn::ConvertTo(kIntegers, nearest_rank(aim, levels));
        hn::StoreU(rank, kIntegers, &ranks[i][lane]);
        return hn::GatherIndex(kTag, levels.values.data(), rank);
      });
      continue;
    }
    for (int i = 0; i < (codebook ? tile.group / kVectorWeights : tile.group); ++i) {
      const Vec scaled = hn::Mul(hn::Add(load(tile.weights[i], lane), load(offsets, lane)), inverse);
      const Vec rank = codebook ? nearest_row(tile, levels, lane, i, scale) : nearest_rank(scaled, levels);
      hn::StoreU(hn::ConvertTo(kIntegers, rank), kIntegers, &ranks[i][lane]);
    }
  }
  return ranks;
}

}  // namespace
}  // namespace nibble::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nibble {

HWY_EXPORT(aim_tile);
HWY_EXPORT(match_codebook);
HWY_EXPORT(search_scales);
HWY_EXPORT(round_tile);

void aim_tile(const Lanes* weights, const Lanes* carried, const Lanes* errors, const ErrorMetric& metric, int first,
              Tile& tile) {
  HWY_DYNAMIC_DISPATCH(aim_tile)(weights, carried, errors, metric, first, tile);
}

void match_codebook(const Levels& codebook, Tile& tile) { HWY_DYNAMIC_DISPATCH(match_codebook)(codebook, tile); }

Fit search_scales(const Tile& tile, const Levels& levels, const Storable& storable, const Window& window,
                  const Guess& guess) {
  return HWY_DYNAMIC_DISPATCH(search_scales)(tile, levels, storable, window, guess);
}

Ranks round_tile(const Tile& tile, const Levels& levels, const Lanes& scale, const Lanes& offset) {
  return HWY_DYNAMIC_DISPATCH(round_tile)(tile, levels, scale, offset);
}

}  // namespace nibble
#endif
