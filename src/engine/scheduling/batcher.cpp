#include "engine/scheduling/batcher.h"

#include <algorithm>
#include <utility>

namespace nibble::scheduling {
namespace {

// A long prompt leaves a spare snapshot so often, for one that shares only part of it. These need no extra pass.
constexpr int kSpareSnapshotTokens = 4096;

bool on_gpu(const Engine& engine) { return engine.device().backend == "cuda"; }

int pages_for(int positions) { return ceil_div(positions, kPageTokens); }

}  // namespace

// On an H100 a cut costs a 27B's prompt as much as 128 more rows, and moving a snapshot holds up every job.
Batcher::Batcher(Engine& engine, double stall_ms)
    : engine_(engine),
      recurrent_(engine.recurrent()),
      thresholds_(on_gpu(engine) ? Thresholds{128, 2048} : Thresholds{1, 1}),
      cache_(engine, thresholds_.moved_tokens),
      pacer_(stall_ms, on_gpu(engine) ? 512 : kPageTokens) {
  const Limits& limits = engine.limits();
  if (limits.slots > limits.spans) totals_.cache_capacity = limits.slots + limits.host_slots;
}

ServiceStatistics Batcher::statistics() const {
  ServiceStatistics statistics = totals_;
  statistics.running_jobs = static_cast<int>(running_.size());
  statistics.cache_entries = cache_.size();
  return statistics;
}

void Batcher::cancel(Service::JobId job) {
  for (const Streams* streams : {&waiting_, &running_}) {
    const auto found = std::ranges::find(*streams, job, &Stream::id);
    if (found != streams->end()) (*found)->finish(Finish::kCancelled);
  }
  set_finished_aside();
}

void Batcher::end_all(Finish finish, std::string_view failure) {
  for (Streams* streams : {&running_, &waiting_}) {
    for (const auto& stream : std::exchange(*streams, {})) {
      stream->finish(finish, failure);
      finished_.push_back(stream);
    }
  }
}

// Passes in flight may still write to a finished job's slot and pages. That is safe, because they only write beyond
// the rows that were kept, and whatever uses that memory next runs after them.
void Batcher::set_finished_aside() {
  for (Streams* streams : {&running_, &waiting_}) {
    std::erase_if(*streams, [&](const std::shared_ptr<Stream>& stream) {
      if (!stream->finished()) return false;
      if (const auto place = std::move(stream->place)) {
        const std::vector<int>& ends = stream->job.turn_ends;
        totals_.longest_sequence = std::max(totals_.longest_sequence, place->transcript.sequence.length());
        place->transcript.borders.push_back(stream->prompt_length());
        if (caches(*stream))
          cache_.retire(std::move(place->transcript), ends.empty() ? stream->prompt_length() : ends.back());
      }
      finished_.push_back(stream);
      return true;
    });
  }
}

void Batcher::admit() {
  int places = engine_.limits().spans - static_cast<int>(running_.size());
  if (short_of_pages_ && !running_.empty()) return;
  for (auto next = waiting_.begin(); next != waiting_.end() && places > 0; --places) {
    Stream& stream = **next;
    if (!is_safe(stream, stream.prompt_length())) break;
    if (follows_leader(stream)) {
      ++next;
      continue;
    }
    running_.push_back(*next);
    next = waiting_.erase(next);
    start(stream);
  }
  set_finished_aside();
}

// Jobs that arrive together with a common prefix compute it once: the later ones wait for a snapshot of the first.
bool Batcher::follows_leader(Stream& stream) {
  if (const auto leader = stream.leader.lock();
      leader && leader->prefilling() && leader->length() < stream.awaited_length) {
    return true;
  }
  std::shared_ptr<Stream> leader;
  int length = 0;
  for (const auto& other : running_) {
    if (!caches(stream) || !caches(*other) || !other->prefilling()) continue;
    const int common = common_length(stream.job.prompt, other->job.prompt);
    const int shared = page_start(std::min({common, stream.prompt_length() - 1, other->prompt_length()}));
    if (shared > std::max(length, other->length())) leader = other, length = shared;
  }
  if (!leader || length - cache_.reusable(stream.job.prompt) < thresholds_.snapshot_tokens) return false;
  if (recurrent_) leader->cuts[length] = Role::kShared;
  stream.leader = leader;
  stream.awaited_length = length;
  return true;
}

void Batcher::start(Stream& stream) {
  PrefixCache::Start start = caches(stream) ? cache_.resume(stream.job.prompt) : cache_.start_cold();
  stream.start(std::move(start.transcript));
  reserve(stream, stream.prompt_length());
  if (caches(stream) && recurrent_) plan_cuts(stream, start.branch);
  // A short prompt goes ahead of a long one, unless that has waited for as many tokens as it has.
  stream.deadline = totals_.prompt_tokens + stream.prompt_length() - stream.length();
  totals_.cached_tokens += stream.length();
  totals_.cache_hits += stream.length() > 0 ? 1 : 0;
}

void Batcher::plan_cuts(Stream& stream, int branch) const {
  const std::vector<int>& ends = stream.job.turn_ends;
  const auto cut = [&](int position, Role role) {
    stream.cuts[page_start(std::min(position, stream.prompt_length() - 1))] = role;
  };
  // A long prompt does not notice another pass, and spares its follow-up the tokens.
  const bool is_long = stream.prompt_length() - stream.length() >= 16 * thresholds_.snapshot_tokens;
  // If the last answer came back as it was generated, the next is likely to, and will then be resumed at its end.
  const std::vector<int>& borders = stream.place->transcript.borders;
  const bool continues_answer = !borders.empty() && borders.back() == stream.length();
  if (is_long || !continues_answer) cut(ends.empty() ? stream.prompt_length() : ends.back(), Role::kLatest);
  if (ends.size() > 1) cut(ends.front(), Role::kShared);
  cut(branch, Role::kShared);

  int previous = stream.length();
  std::erase_if(stream.cuts, [&](const auto& each) {
    if (each.first - previous < (is_long ? 1 : thresholds_.snapshot_tokens)) return true;
    previous = each.first;
    return false;
  });
}

// The banker's rule: with this stream grown to so many positions, there must be an order in which every job can reach
// its longest and then hand back its pages. So some job can always go on, and none is ever preempted.
bool Batcher::is_safe(const Stream& stream, int positions) const {
  std::vector<std::pair<int, int>> claims;  // Pages still to come, and pages held.
  int free = engine_.limits().pages;
  const auto claim = [&](const Stream& each, int held) {
    claims.emplace_back(pages_for(each.longest()) - held, held);
    free -= held;
  };
  claim(stream, pages_for(positions));
  for (const auto& other : running_) {
    if (other.get() != &stream) claim(*other, other->place->transcript.sequence.pages());
  }
  std::ranges::sort(claims);
  return std::ranges::all_of(claims,
                             [&](const auto& each) { return each.first <= std::exchange(free, free + each.second); });
}

void Batcher::reserve(Stream& stream, int positions) {
  Sequence& sequence = stream.place->transcript.sequence;
  cache_.make_room(0, pages_for(positions) - sequence.pages());
  engine_.reserve(sequence, positions - sequence.length());
}

void Batcher::step() {
  if (flights_.empty()) stopwatch_.lap_ms();
  const bool ahead = submit() && engine_.runs_ahead();
  if (flights_.size() > (ahead ? 1 : 0)) collect();
  set_finished_aside();
}

// False if there is nothing to submit, or not before the host has seen the tokens of the pass in flight.
bool Batcher::submit() {
  const Streams decoding = ready_to_decode();
  if (decoding.empty() || (!prompted_last_ && std::ranges::any_of(running_, &Stream::prefilling))) {
    report_last_round();
    return prompted_last_ = submit_prompts();
  }
  // Drafts and masks depend on the latest token.
  const bool in_rounds =
      speculates() || std::ranges::any_of(decoding, [](const auto& stream) { return stream->steered(2); });
  if (in_rounds && !flights_.empty()) return false;
  prompted_last_ = false;
  ++totals_.decode_steps;
  totals_.decode_spans += std::ssize(decoding);
  in_rounds ? run_round(decoding) : submit_step(decoding);
  return true;
}

bool Batcher::submit_prompts() {
  const Streams streams = [&] {
    Streams prefilling;
    std::ranges::copy_if(running_, std::back_inserter(prefilling), &Stream::prefilling);
    std::ranges::stable_sort(prefilling, {}, &Stream::deadline);
    return prefilling;
  }();
  const bool paced = std::ranges::any_of(running_, &Stream::decoding);
  double share_left = 1;  // Of a paced pass.
  Flight flight{RowKind::kPrompt};
  std::vector<PromptSpan> spans;
  for (const auto& stream : streams) {
    const int begin = stream->length();
    const double paced_rows = pacer_.rows_at(begin);
    int most_rows = engine_.limits().prompt_rows - flight.rows;
    if (paced) most_rows = static_cast<int>(std::min<double>(most_rows, share_left * paced_rows));
    if (spans.empty()) most_rows = std::max(most_rows, kPageTokens);
    int end = stream->cuts.empty() ? stream->prompt_length() : stream->cuts.begin()->first;
    if (end > begin + most_rows) end = page_start(begin + most_rows);
    if (end <= begin) break;

    const bool samples = end == stream->prompt_length() && stream->job.max_tokens > 0;
    PromptSpan& span = spans.emplace_back(PromptSpan{stream->place->decoding, samples ? 1 : 0});
    span.tokens.assign(stream->job.prompt.begin() + begin, stream->job.prompt.begin() + end);
    span.masks = samples && stream->steered(1) ? stream.get() : nullptr;
    stream->unseen_tokens += span.outputs;
    flight.parts.push_back({stream, end, samples});
    flight.rows += end - begin;
    flight.depths += (begin + end) / 2.0 * (end - begin);
    share_left -= (end - begin) / paced_rows;
  }
  if (spans.empty()) return false;
  engine_.submit_prompt(spans);
  totals_.prompt_tokens += flight.rows;
  for (const Flight::Part& part : flights_.emplace_back(std::move(flight)).parts) take_snapshot(*part.stream);
  return true;
}

void Batcher::take_snapshot(Stream& stream) {
  const int length = stream.length();
  const auto cut = stream.cuts.extract(length);
  const bool spare = length % kPageTokens == 0 && length - stream.last_snapshot >= kSpareSnapshotTokens;
  if (!caches(stream) || (recurrent_ && !cut && !spare)) return;
  cache_.snapshot(stream.place->transcript, !recurrent_ ? Role::kLatest : cut ? cut.mapped() : Role::kSpare);
  stream.last_snapshot = length;
}

// Those that have, or can safely get, a page for their next row; and for their drafts if possible.
Batcher::Streams Batcher::ready_to_decode() {
  Streams ready;
  short_of_pages_ = false;
  for (const auto& stream : running_) {
    if (!stream->decoding()) continue;
    const Sequence& sequence = stream->place->transcript.sequence;
    const int wanted = std::min(stream->longest(), stream->length() + engine_.draft_shape().block_size);
    if (pages_for(wanted) > sequence.pages() && is_safe(*stream, wanted)) reserve(*stream, wanted);
    const int rows = std::min(wanted, sequence.pages() * kPageTokens) - stream->length();
    stream->place->decoding.most_rows = rows;
    if (rows > 0) ready.push_back(stream);
    short_of_pages_ |= rows == 0;
  }
  return ready;
}

// A job whose last token is still unseen gets it on the device, and keeps the row only if it proves to go on.
void Batcher::submit_step(const Streams& streams) {
  std::vector<const DecodeSpan*> spans;
  Flight flight{RowKind::kDecode};
  for (const auto& stream : streams) {
    Decoding& decoding = stream->place->decoding;
    if (stream->unseen_tokens > 0) decoding.tokens = {kSampledToken};
    decoding.masks = nullptr;
    spans.push_back(&decoding);
    flight.parts.push_back({stream, stream->length() + 1, true});
  }
  engine_.submit_decode(spans);
  for (const auto& stream : streams) {
    if (stream->unseen_tokens++ == 0) stream->place->transcript.sequence.keep(stream->place->decoding.tokens);
  }
  flights_.push_back(std::move(flight));
  report_last_round();
}

void Batcher::collect() {
  const std::vector<int32_t> tokens = engine_.collect();
  const Flight flight = std::move(flights_.front());
  flights_.pop_front();
  const double ms = stopwatch_.lap_ms();
  (flight.kind == RowKind::kPrompt ? totals_.prompt_seconds : totals_.decode_seconds) += ms / 1000;
  if (flight.rows > 0) pacer_.observe(flight.rows, flight.depths / flight.rows, ms);

  size_t outputs = 0;
  for (const auto& [stream, end, samples] : flight.parts) {
    const size_t output = samples ? outputs++ : 0;
    if (stream->finished()) continue;
    if (flight.kind == RowKind::kPrompt) stream->reach(end);
    if (samples) {
      Decoding& decoding = stream->place->decoding;
      decoding.tokens = {tokens[output]};
      ++totals_.generated_tokens;
      const bool goes_on = stream->emit(tokens[output], engine_.likelihoods()[output]);
      if (--stream->unseen_tokens > 0 && goes_on) decoding.sequence->keep(decoding.tokens);
    }
    stream->report_progress();
  }
}

void Batcher::run_round(const Streams& streams) {
  std::vector<Decoding*> decodings;
  for (const auto& stream : streams) decodings.push_back(&stream->place->decoding);
  Round round(engine_, decodings);
  for (const auto& stream : streams) {
    Decoding& decoding = stream->place->decoding;
    decoding.masks = stream->steered(static_cast<int>(decoding.tokens.size())) ? stream.get() : nullptr;
  }
  if (std::ranges::any_of(decodings, [](const Decoding* decoding) { return decoding->masks != nullptr; }))
    round.reveal();
  round.verify();
  report_last_round();
  round.finish();
  totals_.decode_seconds += stopwatch_.lap_ms() / 1000;

  std::span<const Likelihoods> likelihoods = engine_.likelihoods();
  for (const auto& stream : streams) {
    Decoding& decoding = stream->place->decoding;
    const int rows = static_cast<int>(decoding.tokens.size());
    int count = 0;
    for (bool goes_on = true; goes_on && count < std::ssize(decoding.emitted); ++count) {
      goes_on = stream->emit(decoding.emitted[count], likelihoods[count]);
    }
    count_round(rows - 1, static_cast<int>(decoding.emitted.size()) - 1);
    totals_.generated_tokens += count;
    decoding.keep(count);
    likelihoods = likelihoods.subspan(rows);
  }
  unreported_ = streams;
  if (!engine_.runs_ahead()) report_last_round();
}

// A report wakes a client's thread, which is slow enough to put off until the GPU has its next round to work on.
void Batcher::report_last_round() {
  for (const auto& stream : std::exchange(unreported_, {})) stream->report_progress();
}

void Batcher::count_round(int drafts, int accepted) {
  std::vector<int64_t>& by_position = totals_.accepted_by_position;
  totals_.draft_rounds += drafts > 0 ? 1 : 0;
  totals_.drafted_tokens += drafts;
  by_position.resize(std::max<size_t>(by_position.size(), drafts));
  for (int position = 0; position < accepted; ++position) ++by_position[position];
}

}  // namespace nibble::scheduling
