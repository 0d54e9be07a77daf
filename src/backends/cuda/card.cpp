#include "backends/cuda/card.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "backends/cuda/built.h"
#include "core/error.h"
#include "core/strings.h"

namespace nibble::cuda {
namespace {

constexpr int kKiB = 1024;
// A card's nominal memory is in GiB. Counting it in GB leaves the difference to the driver and the display.
constexpr int64_t kGB = 1'000'000'000;

constexpr std::array kCards = {
    NamedCard{"sm_80", {80, 163 * kKiB}},
    NamedCard{"sm_86", {86, 99 * kKiB}},
    NamedCard{"sm_89", {89, 99 * kKiB}},
    NamedCard{"sm_90", {90, 227 * kKiB}},
    NamedCard{"sm_100", {100, 227 * kKiB}},
    NamedCard{"sm_120", {120, 99 * kKiB}},
    NamedCard{"rtx3060", {86, 99 * kKiB, 28, 12 * kGB}},
    NamedCard{"rtx3090", {86, 99 * kKiB, 82, 24 * kGB}},
    NamedCard{"rtx4090", {89, 99 * kKiB, 128, 24 * kGB}},
    NamedCard{"rtx5090", {120, 99 * kKiB, 170, 32 * kGB}},
};

constexpr std::array kBuilt = {NIBBLE_CAPABILITIES};

Card find_card(std::string_view name) {
  std::vector<std::string_view> names;
  for (const NamedCard& each : kCards) {
    if (lower_case(name) == each.name) return each.card;
    names.push_back(each.name);
  }
  throw InvalidInput("there is no card {:?}; the names are {}", name, fmt::join(names, ", "));
}

}  // namespace

std::span<const NamedCard> named_cards() { return kCards; }
std::span<const int> built_capabilities() { return kBuilt; }

// Machine code also runs on the later minor versions of its architecture.
bool is_built_for(int capability) {
  return std::ranges::any_of(kBuilt, [&](int built) { return built / 10 == capability / 10 && built <= capability; });
}

Card assume_card(std::string_view name, const Card* real) {
  Card card = find_card(name);
  if (card.kernels() == KernelSet::kPortable && !NIBBLE_PORTABLE_KERNELS) {
    throw InvalidInput("this build has no kernels for {}; configure it with -DNIBBLE_CUDA_PORTABLE=ON", name);
  }
  if (card.kernels() == KernelSet::kHopper && !(NIBBLE_HOPPER_KERNELS && (!real || real->capability == 90))) {
    throw InvalidInput("only a Hopper card, and a build for it, can assume {}", name);
  }
  if (!real) return card;
  card.shared_bytes = std::min(card.shared_bytes, real->shared_bytes);
  card.multiprocessors = std::min(card.multiprocessors, real->multiprocessors);
  return card;
}

}  // namespace nibble::cuda
