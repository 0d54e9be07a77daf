// A team of blocks samples one row. Nothing is sorted: top-k finds its threshold with histograms, and top-p needs none,
// because it can test the winner of a draw instead.
#include <cooperative_groups.h>

#include <algorithm>
#include <cfloat>
#include <cub/block/block_scan.cuh>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/ptx/copy.cuh"
#include "backends/cuda/ptx/kernel_set.cuh"
#include "backends/cuda/sampler.h"
#include "backends/cuda/warp.cuh"

namespace nibble::cuda {
namespace {

using Job = SamplingJob;
using Row = Job::Row;

#if NIBBLE_FOR_HOPPER
// The largest cluster, whose shared memory holds the scores. Three such blocks share a multiprocessor, so that 16 rows
// run at once.
using Team = cooperative_groups::cluster_group;
constexpr int kBlocks = 16;
constexpr int kThreads = 384;
#define NIBBLE_TEAM_KERNEL __global__ void __cluster_dims__(kBlocks) __launch_bounds__(kThreads, 3)
#else
// One block, whose scores stay in L2.
struct Team {
  __device__ static void barrier_arrive() {}
  __device__ static void barrier_wait() {}
  __device__ static void sync() { __syncthreads(); }
  __device__ static auto* map_shared_rank(auto* place, int /*block*/) { return place; }
};
constexpr int kBlocks = 1;
constexpr int kThreads = 1024;
#define NIBBLE_TEAM_KERNEL __global__ void __launch_bounds__(kThreads, 1)
#endif
constexpr int kWarps = kBlocks * kThreads / 32;

NIBBLE_HOST_DEVICE int tokens_per_block(int tokens) { return round_up(ceil_div(tokens, kBlocks), 4); }

struct Candidate {
  float score = -INFINITY;
  int token = 0;

  // The lowest id wins a tie.
  __device__ void challenge(Candidate other) {
    if (other.score > score || (other.score == score && other.token < token)) *this = other;
  }
  __device__ Candidate best_of_warp() const {
    const uint32_t best = __reduce_max_sync(kAllLanes, key_of(score));
    return {score_of(best), __reduce_min_sync(kAllLanes, key_of(score) == best ? token : INT_MAX)};
  }
};

// Arrays that other blocks touch come in pairs and alternate, so that each use needs only one of the team's barriers.
struct Shared {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  uint2 warp_results[2][kWarps];
  int histograms[2][kThreads];
  Scan::TempStorage scan;
  int found_bin;
  int found_above;
  bool found_exact;
};

// One thread's part in a row. All threads of the team make the same calls and get the same results.
class RowSampler {
 public:
  __device__ RowSampler(const Job& job, Shared& shared, float* scores)
      : job_(job),
        row_(job.rows[blockIdx.y]),
        rule_(row_.sampling),
        shared_(shared),
        scores_(kHopper ? scores : job.scores + int64_t{job.stride} * blockIdx.y),
        first_(blockIdx.x * tokens_per_block(job.tokens)),
        count_(min(tokens_per_block(job.tokens), job.tokens - first_)) {}

  __device__ int choose() {
    Team::barrier_arrive();
    rule_.penalises() ? load_penalised() : load_logits();
    if (row_.mask) apply_mask();
    const Candidate own = finish_scores(rule_.temperature);
    own_best_ = own.score;
    Team::barrier_wait();  // Every block has started, so its shared memory exists.

    const Candidate* warp_bests = exchange(own.best_of_warp());
    best_ = best_of(warp_bests);
    if (rule_.temperature <= 0 || isinf(best_.score)) return best_.token;

    const bool limited = rule_.top_k > 0 && rule_.top_k < job_.tokens;
    const float top_k_floor = limited ? top_k_threshold(warp_bests) : -FLT_MAX;
    float floor = rule_.min_p > 0 ? fmaxf(top_k_floor, best_.score + logf(fminf(rule_.min_p, 1))) : top_k_floor;
    // A winner inside the nucleus also wins the nucleus alone. One outside rules out every score up to its own.
    // This takes 1 − log(top_p) draws on average.
    while (true) {
      const int token = draw(floor);
      if (rule_.top_p >= 1 || token == best_.token) return token;
      const float score = score_at(token);
      if (in_nucleus(score, top_k_floor)) return token;
      floor = nextafterf(score, INFINITY);
    }
  }

  // `result` is null for all threads but one.
  __device__ void score(int chosen, Likelihoods* result) {
    Team::barrier_arrive();
    load_logits();
    Candidate own = finish_scores(1);
    own_best_ = own.score;
    Team::barrier_wait();

    best_ = best_of(exchange(own.best_of_warp()));
    const float log_mass = logf(masses(INFINITY, -FLT_MAX).y);
    const auto scored = [&](Candidate each) { return ScoredToken{each.token, each.score - best_.score - log_mass}; };
    if (result) result->chosen = scored({fmaxf(logits()[chosen - first_], -INFINITY), chosen});
    for (int rank = 0; rank < row_.likeliest; ++rank) {
      const Candidate next = best_of(exchange(own.best_of_warp()));
      if (result) result->likeliest[rank] = scored(next);
      if (own.token != next.token || own.score == -INFINITY) continue;
      scores_[own.token - first_] = -INFINITY;
      own = {};
      for_scores_from(-FLT_MAX, [&](float score, int token) { own.challenge({score, token}); });
    }
  }

 private:
  __device__ const float* logits() const { return job_.logits + int64_t{job_.stride} * blockIdx.y + first_; }

  __device__ void load_four(int index) {
    if constexpr (kHopper) {
      copy_async(scores_ + index, logits() + index, true);
    } else {
      store4(scores_ + index, __ldg(reinterpret_cast<const float4*>(logits() + index)));
    }
  }

  __device__ void load_logits() {
    for (int index = threadIdx.x * 4; index < count_; index += kThreads * 4) load_four(index);
  }

  // Logits that no penalty touches are copied as usual. The rest are few, and are gathered in a second pass.
  __device__ void load_penalised() {
    constexpr int kStride = kThreads * 4;
    count_history();
    for (int start = threadIdx.x * 4; start < count_; start += 32 * kStride) {
      uint32_t touched = 0;  // A bit for each of this thread's next 32 fours.
      for (int index = start, bit = 0; index < count_ && bit < 32; index += kStride, ++bit) {
        const int4 counts = *reinterpret_cast<const int4*>(scores_ + index);
        if (counts.x | counts.y | counts.z | counts.w) {
          touched |= 1U << bit;
        } else {
          load_four(index);
        }
      }
      for (; touched; touched &= touched - 1) {
        const int index = start + (__ffs(touched) - 1) * kStride;
        const int4 counts = *reinterpret_cast<const int4*>(scores_ + index);
        const float4 four = load4(logits() + index);
        const auto apply = [&](float logit, int count) { return rule_.penalised(logit, count & 1, count >> 1); };
        store4(scores_ + index,
               {apply(four.x, counts.x), apply(four.y, counts.y), apply(four.z, counts.z), apply(four.w, counts.w)});
      }
    }
  }

  // Until the scores replace them, their places hold twice the times generated, plus 1 for a repeated token.
  __device__ void count_history() {
    int* counts = reinterpret_cast<int*>(scores_);
    for (int index = threadIdx.x * 4; index < count_; index += kThreads * 4) store4(scores_ + index, splat(0));
    __syncthreads();
    const int32_t* pages = job_.page_tables + row_.slot * job_.pages_per_slot;
    const int from =
        rule_.repetition_penalty == 1 ? rule_.generated_from : min(rule_.repetition_from, rule_.generated_from);
    for (int start = max(from, 0) / 4 * 4 + threadIdx.x * 4; start <= row_.position; start += kThreads * 4) {
      const int32_t* page = job_.page_tokens + pages[start / kPageTokens] * kPageTokens;
      const int4 four = *reinterpret_cast<const int4*>(page + start % kPageTokens);
      int position = start;
      for (const int token : {four.x, four.y, four.z, four.w}) {
        if (position <= row_.position && token >= first_ && token < first_ + count_) {
          if (position >= rule_.repetition_from) atomicOr(counts + token - first_, 1);
          if (position >= rule_.generated_from) atomicAdd(counts + token - first_, 2);
        }
        ++position;
      }
    }
    __syncthreads();
  }

  // The mask is in host memory, so each word is read once, by the thread that clears its tokens.
  __device__ void apply_mask() {
    for (int first = first_ / 32 * 32 + threadIdx.x * 32, round = 0; round * kThreads * 32 < count_ + 32; ++round) {
      const uint32_t allowed = first < first_ + count_ ? row_.mask[first / 32] : ~0U;
      wait_for_copies();
      __syncthreads();
      for (int step = 0; allowed != ~0U && step < 32; ++step) {
        const int bit = (step + lane_index()) % 32;  // A bank for each lane.
        const int index = first + bit - first_;
        if (index >= 0 && index < count_ && bits(allowed, bit, 1) == 0) scores_[index] = -INFINITY;
      }
      first += kThreads * 32;
    }
    __syncthreads();
  }

  // Turns logits into scores, and returns this thread's best. A NaN, and the padding after the last token, become −∞.
  __device__ Candidate finish_scores(float temperature) {
    const bool divides = temperature > 0 && temperature != 1;
    Candidate best;
    wait_for_copies();
    for (int index = threadIdx.x * 4; index < count_; index += kThreads * 4) {
      float4 four = load4(scores_ + index);
      const auto finish = [&](float& score, int offset) {
        score = index + offset < count_ ? fmaxf(score + 0.F, -INFINITY) : -INFINITY;
        if (score > best.score) best = {score, first_ + index + offset};
      };
      if (divides) four = {four.x / temperature, four.y / temperature, four.z / temperature, four.w / temperature};
      finish(four.x, 0), finish(four.y, 1), finish(four.z, 2), finish(four.w, 3);
      store4(scores_ + index, four);
    }
    return best;
  }

  // Calls visit(score, token) for each of this thread's scores from `floor` up.
  template <typename Visit>
  __device__ void for_scores_from(float floor, Visit visit) const {
    if (own_best_ < floor) return;
    for (int index = threadIdx.x * 4; index < count_; index += kThreads * 4) {
      const float4 four = load4(scores_ + index);
      if (four.x >= floor) visit(four.x, first_ + index);
      if (four.y >= floor) visit(four.y, first_ + index + 1);
      if (four.z >= floor) visit(four.z, first_ + index + 2);
      if (four.w >= floor) visit(four.w, first_ + index + 3);
    }
  }

  // A barrier of the team must follow, so that the block that holds the score outlives the read.
  __device__ float score_at(int token) const {
    const int share = tokens_per_block(job_.tokens);
    return *Team::map_shared_rank(scores_ + token % share, token / share);
  }

  // Takes a value from each warp of the team, and returns all of them in order.
  template <typename T>
  __device__ const T* exchange(T value) {
    static_assert(sizeof(T) == sizeof(uint2));
    T* results = reinterpret_cast<T*>(shared_.warp_results[exchanges_++ % 2]);
    const int warp = (blockIdx.x * kThreads + threadIdx.x) / 32;
    if (lane_index() < kBlocks) *Team::map_shared_rank(results + warp, lane_index()) = value;
    Team::sync();
    return results;
  }

  __device__ static Candidate best_of(const Candidate* warp_bests) {
    Candidate best;
#pragma unroll
    for (int first = 0; first < kWarps; first += 32) best.challenge(warp_bests[first + lane_index()]);
    return best.best_of_warp();
  }

  // A floor that keeps the top_k largest finite scores and their ties. Each round narrows a range of keys to one bin.
  __device__ float top_k_threshold(const Candidate* warp_bests) {
    // Every warp has a score as large as the least of their bests. Starting there, one round is usually enough.
    float least = INFINITY;
#pragma unroll
    for (int first = 0; first < kWarps; first += 32) least = fminf(least, warp_bests[first + lane_index()].score);
    least = rule_.top_k <= kWarps ? -warp_max(-least) : -INFINITY;
    uint32_t low = key_of(fmaxf(least, -FLT_MAX)), high = key_of(best_.score);
    int wanted = rule_.top_k;
    for (int round = 0; low < high; ++round) {
      // Bins count down from `high`, and each takes 2^shift keys.
      const int shift = 32 - __clz((high - low) / kThreads);
      int* histogram = shared_.histograms[round % 2];
      histogram[threadIdx.x] = 0;
      __syncthreads();
      for_scores_from(score_of(low), [&](float score, int) {
        const uint32_t key = key_of(score);
        if (key >= low && key <= high) atomicAdd(histogram + ((high - key) >> shift), 1);
      });
      Team::sync();
      int count = 0, above, total;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) count += *Team::map_shared_rank(histogram + threadIdx.x, block);
      Shared::Scan(shared_.scan).ExclusiveSum(count, above, total);
      if (total < wanted) break;  // As a mask may leave.
      if (above < wanted && above + count >= wanted) {
        shared_.found_bin = threadIdx.x;
        shared_.found_above = above;
        shared_.found_exact = above + count == wanted;
      }
      __syncthreads();
      high -= static_cast<uint32_t>(shared_.found_bin) << shift;
      low = high - min(high - low, (1U << shift) - 1);
      wanted -= shared_.found_above;
      if (shared_.found_exact) break;
    }
    return score_of(low);
  }

  // The token with the largest sum of noise and a score from `floor` up.
  __device__ int draw(float floor) {
    Candidate winner;
    if (own_best_ >= floor) {
      const uint64_t seed = rule_.seed;
      const int position = row_.position;
      winner = with_noise(row_, best_);
      for_scores_from(floor, [&](float score, int token) {
        const float most_noise = most_gumbel_noise(seed, position, token);
        if (score + most_noise >= winner.score) winner.challenge(with_noise(row_, {score, token}));
      });
    }
    return best_of(exchange(winner.best_of_warp())).token;
  }

  __device__ __noinline__ static Candidate with_noise(const Row& row, Candidate candidate) {
    return {candidate.score + gumbel_noise(row.sampling.seed, row.position, candidate.token), candidate.token};
  }

  // Whether the scores above `score` hold less than top_p of the probability from `floor` up.
  __device__ bool in_nucleus(float score, float floor) {
    const auto [above, total] = masses(score, floor);
    return score == best_.score || above < rule_.top_p * total;
  }

  // Of the scores above `score`, and of all from `floor` up, where the best has mass 1. Sums have a fixed order.
  __device__ float2 masses(float score, float floor) {
    float above = 0, total = 0;
    for_scores_from(floor, [&](float other, int) {
      const float mass = __expf(other - best_.score);
      total += mass;
      if (other > score) above += mass;
    });
    const float2* warp_sums = exchange(float2{warp_sum(above), warp_sum(total)});
    above = total = 0;
#pragma unroll
    for (int first = 0; first < kWarps; first += 32) {
      above += warp_sums[first + lane_index()].x;
      total += warp_sums[first + lane_index()].y;
    }
    return {warp_sum(above), warp_sum(total)};
  }

  const Job& job_;
  const Row& row_;
  const Sampling& rule_;
  Shared& shared_;
  float* scores_;  // Of tokens first_ to first_ + count_ − 1. A thread owns four in every 4 · kThreads.
  int first_;
  int count_;
  float own_best_;
  Candidate best_;
  int exchanges_ = 0;
};

NIBBLE_TEAM_KERNEL sample(const __grid_constant__ Job job) {
  __shared__ Shared shared;
  extern __shared__ __align__(16) float scores[];
  follow_previous_kernel();
  const int token = RowSampler(job, shared, scores).choose();
  if (blockIdx.x != 0 || threadIdx.x != 0) return;
  job.chosen[blockIdx.y] = token;
  if (const Row& row = job.rows[blockIdx.y]; row.last) job.sampled_tokens[row.slot] = token;
}

NIBBLE_TEAM_KERNEL score(const __grid_constant__ Job job) {
  __shared__ Shared shared;
  extern __shared__ __align__(16) float scores[];
  follow_previous_kernel();
  if (job.rows[blockIdx.y].likeliest < 0) return;
  const bool reports = blockIdx.x == 0 && threadIdx.x == 0;
  RowSampler(job, shared, scores)
      .score(reports ? job.chosen[blockIdx.y] : 0, reports ? job.likelihoods + blockIdx.y : nullptr);
}

void launch(void (*kernel)(Job), const Job& job, int rows, cudaStream_t stream) {
  if (kHopper) check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  const int shared_bytes = kHopper ? tokens_per_block(job.tokens) * 4 : 0;
  launch_overlapped(kernel, {dim3(kBlocks, rows), kThreads, shared_bytes, stream}, job);
}

}  // namespace

template <>
void launch_sampling<kKernelSet>(const Job& job, int rows, cudaStream_t stream) {
  launch(sample, job, rows, stream);
  if (std::any_of(job.rows, job.rows + rows, [](const Row& row) { return row.likeliest >= 0; })) {
    launch(score, job, rows, stream);
  }
}

}  // namespace nibble::cuda
