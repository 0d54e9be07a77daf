// What the planner knows of a card, and which kernels serve it.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace nibble::cuda {

// Kernels that depend on the card are compiled once for each set that a build needs. Hopper's use wgmma, bulk copies
// and clusters. The portable ones need only mma.sync, cp.async and 99 KB of shared memory.
enum class KernelSet { kHopper, kPortable };

// What a set's kernels may give one block.
constexpr int shared_limit(KernelSet set) { return (set == KernelSet::kHopper ? 227 : 99) * 1024; }

// How long a kernel waits for another block before it gives up.
constexpr uint32_t kPatienceSeconds = 20;

// The defaults are an H100's.
struct Card {
  int capability = 90;  // As in sm_90.
  int shared_bytes = shared_limit(KernelSet::kHopper);
  int multiprocessors = 132;
  int64_t memory_bytes = 80'000'000'000;

  KernelSet kernels() const { return capability == 90 ? KernelSet::kHopper : KernelSet::kPortable; }
};

struct NamedCard {
  std::string_view name;
  Card card;
};

// What BackendOptions::card may name: architectures, which are as large as an H100, and some products.
std::span<const NamedCard> named_cards();

// The named card's features, within the limits of both. Throws InvalidInput if the name is unknown, or if this build or
// the real card, which may be null, cannot run its kernels.
Card assume_card(std::string_view name, const Card* real);

// Whether this build has code that runs on such a card, and the architectures that it has code for.
bool is_built_for(int capability);
std::span<const int> built_capabilities();

}  // namespace nibble::cuda
