#include "api/start_engine.h"

#include <fmt/format.h>

#include "api/options.h"

namespace nibble {
namespace {

double gigabytes(int64_t bytes) { return static_cast<double>(bytes) / 1e9; }

}  // namespace

Engine start_engine(const Model& model, const EngineOptions& options, const Log& log, const Progress& progress) {
  if (log && options.device == Device::kAuto && options.backend.card.empty()) {
    if (const auto reason = why_no_gpu()) log("using the CPU: " + *reason);
  }
  Engine engine(model, options, progress);
  if (!log) return engine;
  const MemoryPlan& memory = engine.memory();
  const Limits& limits = engine.limits();
  log(fmt::format("device: {}, on {}", engine.device().backend, engine.device().description));
  log(fmt::format("memory: {:.2f} GB = {:.2f} weights + {:.2f} cache for {} tokens + {:.2f} state + {:.2f} workspace",
                  gigabytes(memory.total_bytes()), gigabytes(memory.weight_bytes), gigabytes(memory.cache_bytes),
                  options.capacity.serving ? limits.pages * kPageTokens : limits.context, gigabytes(memory.state_bytes),
                  gigabytes(memory.workspace_bytes)));
  if (options.capacity.serving) {
    log(fmt::format("serving: {} requests at once, of up to {} tokens each; {} snapshots for the prefix cache",
                    limits.spans, limits.context, limits.slots - limits.spans));
  }
  if (limits.host_slots > 0) {
    log(fmt::format("host memory: {} more snapshots and {} tokens", limits.host_slots,
                    limits.host_pages * kPageTokens));
  }
  if (const DraftShape& draft = engine.draft_shape(); draft.kind != DraftKind::kNone) {
    log(fmt::format("drafts: {}, in blocks of up to {}", draft_name(draft.kind), draft.model_block_size()));
  }
  return engine;
}

}  // namespace nibble
