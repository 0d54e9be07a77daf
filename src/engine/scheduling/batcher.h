#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/scheduling/pacer.h"
#include "engine/scheduling/stream.h"

namespace nibble::scheduling {

// Decides which jobs run and what each pass holds. Prompt passes and decode steps take turns.
class Batcher {
 public:
  using Streams = std::vector<std::shared_ptr<Stream>>;

  Batcher(Engine& engine, double stall_ms);

  bool speculates() const { return engine_.draft_shape().kind != DraftKind::kNone; }
  bool idle() const { return waiting_.empty() && running_.empty() && flights_.empty(); }
  ServiceStatistics statistics() const;

  void add(const Streams& arrivals) { waiting_.insert(waiting_.end(), arrivals.begin(), arrivals.end()); }
  void cancel(Service::JobId job);
  // Does not touch the device.
  void end_all(Finish finish, std::string_view failure = "");
  // Starts waiting jobs in order, while there are slots and pages for them.
  void admit();
  // Submits a pass if it can, and waits for one at most.
  void step();
  Streams take_finished() { return std::exchange(finished_, {}); }

 private:
  struct Flight {
    struct Part {
      std::shared_ptr<Stream> stream;
      int end;  // Of its rows.
      bool samples;
    };

    RowKind kind;
    std::vector<Part> parts;
    int rows = 0;       // Of prompts,
    double depths = 0;  // and the sum of their positions.
  };

  // What a cut or a copy must save to be worth its time.
  struct Thresholds {
    int snapshot_tokens;
    int moved_tokens;
  };

  bool caches(const Stream& stream) const {
    return stream.job.use_cache && engine_.limits().slots > engine_.limits().spans;
  }
  bool follows_leader(Stream& stream);
  void start(Stream& stream);
  void plan_cuts(Stream& stream, int branch) const;
  bool is_safe(const Stream& stream, int positions) const;
  void reserve(Stream& stream, int positions);
  void set_finished_aside();

  bool submit();
  bool submit_prompts();
  void take_snapshot(Stream& stream);
  Streams ready_to_decode();
  void submit_step(const Streams& streams);
  void run_round(const Streams& streams);
  void report_last_round();
  void collect();
  void count_round(int drafts, int accepted);

  Engine& engine_;
  const bool recurrent_;
  const Thresholds thresholds_;
  PrefixCache cache_;
  Pacer pacer_;
  Streams waiting_;
  Streams running_;
  Streams finished_;
  Streams unreported_;
  std::deque<Flight> flights_;
  bool prompted_last_ = false;
  bool short_of_pages_ = false;  // A running job had to sit out the last step.
  Stopwatch stopwatch_;          // Since the oldest pass in flight reached the device.
  ServiceStatistics totals_;
};

}  // namespace nibble::scheduling
