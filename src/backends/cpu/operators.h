// The operators of the cpu back end: how each divides its work among the threads and hands it to the vector kernels.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/host/backend.h"
#include "backends/host/memory.h"
#include "core/team.h"

namespace nibble::cpu {

// Those of the linear operator come first, in the order of `Method`.
inline constexpr auto kRoutes =
    host::with_shared_routes(Route{"linear", "linear.float", Rounding::kFloat32, Rounding::kFloat32},
                             Route{"linear", "linear.stream8", Rounding::kInt8, Rounding::kInt8},
                             Route{"linear", "linear.tile8", Rounding::kInt8, Rounding::kInt8},
                             Route{"linear", "linear.fold8", Rounding::kInt8, Rounding::kInt8},
                             Route{"embed", "embed.packed", Rounding::kFloat32, Rounding::kFloat32},
                             Route{"attention", "attention.paged16", Rounding::kFloat16, Rounding::kFloat32},
                             Route{"deltanet", "deltanet.recurrent", Rounding::kFloat32, Rounding::kFloat32});
inline constexpr const Route& kEmbedRoute = kRoutes[4];
inline constexpr const Route& kAttentionRoute = kRoutes[5];
inline constexpr const Route& kDeltaNetRoute = kRoutes[6];

// Picks the method for each segment of a linear operator. The operator's route is that of the last `Method` among them.
class Planner {
 public:
  // Throws InvalidInput if the forced route does not exist.
  explicit Planner(const BackendOptions& options);

  Method method(const LevelTable& table, RowKind kind, int rows) const;
  const Route& route(const Linear& op, RowKind kind, int rows) const;

 private:
  bool floats_only_;
  std::optional<Method> forced_;
};

// What the operators of one executor have in common. `team` is null while memory is only being planned.
struct Context {
  const Kernels& kernels;
  Planner planner;
  Limits limits;
  int threads;
  std::shared_ptr<Team> team;
};

// Hands out consecutive parts of an operator's scratch memory.
class ScratchLayout {
 public:
  // `count` values of T, for each of several threads or for all.
  template <typename T>
  struct Part {
    int64_t start = 0;
    int64_t thread_bytes = 0;

    T* in(const host::Pass& pass, int thread = 0) const {
      return reinterpret_cast<T*>(pass.scratch + start + thread * thread_bytes);
    }
  };

  template <typename T>
  Part<T> add(int64_t count, int threads = 1) {
    const Part<T> part = {bytes_, round_up(count * int64_t{sizeof(T)}, host::kCacheLineBytes)};
    bytes_ += threads * part.thread_bytes;
    return part;
  }

  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

using SharedPacked = std::shared_ptr<const Packed>;

host::Footprint footprint(const Linear& op, const Context& context);
host::Footprint footprint(const Attention& op, const Context& context);
host::Footprint footprint(const DeltaNet& op, const Context& context);

host::Kernel compile(const Linear& op, std::vector<SharedPacked> segments, const Context& context);
host::Kernel compile(const Attention& op, const Context& context);
host::Kernel compile(const DeltaNet& op, const Context& context);

}  // namespace nibble::cpu
