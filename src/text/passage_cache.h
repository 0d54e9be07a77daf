#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace nibble {

// The tokens of recent passages. A conversation comes back whole with each turn, and tokenising 25,000 tokens again
// would take a third of the time to the answer's first. Threads may share one.
class PassageCache {
 public:
  static constexpr size_t kMinPassageBytes = 64;  // A shorter one is tokenised about as fast as it is stored.
  static constexpr size_t kMaxPassageBytes = 2 << 20;
  static constexpr size_t kGenerationBytes = 16 << 20;

  // False, with nothing appended, if the passage is not there.
  bool append(std::string_view passage, std::vector<int32_t>& ids) {
    if (!keeps(passage)) return false;
    const std::lock_guard lock(mutex_);
    if (const auto found = young_.find(passage); found != young_.end()) {
      ids.insert(ids.end(), found->second.begin(), found->second.end());
      return true;
    }
    const auto found = old_.find(passage);
    if (found == old_.end()) return false;
    ids.insert(ids.end(), found->second.begin(), found->second.end());
    add(passage, found->second);
    return true;
  }

  void put(std::string_view passage, std::span<const int32_t> ids) {
    if (!keeps(passage)) return;
    const std::lock_guard lock(mutex_);
    add(passage, ids);
  }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Generation = std::unordered_map<std::string, std::vector<int32_t>, Hash, std::equal_to<>>;

  static bool keeps(std::string_view passage) {
    return passage.size() >= kMinPassageBytes && passage.size() <= kMaxPassageBytes;
  }

  // What is not used again within a generation is dropped with it.
  void add(std::string_view passage, std::span<const int32_t> ids) {
    young_.emplace(passage, std::vector(ids.begin(), ids.end()));
    young_bytes_ += sizeof(Generation::value_type) + passage.size() + ids.size_bytes();
    if (young_bytes_ < kGenerationBytes) return;
    old_ = std::exchange(young_, {});
    young_bytes_ = 0;
  }

  std::mutex mutex_;
  Generation young_;
  Generation old_;
  size_t young_bytes_ = 0;
};

}  // namespace nibble
