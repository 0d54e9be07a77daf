// A queue in shared memory that one group of copiers fills and whole warps drain, in order. Entries have any
// size up to the capacity; one that would cross the end starts at the beginning instead. Each thread keeps its
// own place in the queue.
#pragma once

#include "backends/cuda/ptx/bulk.cuh"
#include "backends/cuda/weights/packed.h"
#include "core/math.h"

namespace nibble::cuda::decode {

// One barrier for each of kCount consecutive events of an endless series.
template <int kCount>
struct Barriers {
  Barrier barriers[kCount];

  __device__ void init(int arrivals) {
    for (Barrier& barrier : barriers) barrier.init(arrivals);
  }
  __device__ Barrier& operator[](uint32_t event) { return barriers[event % kCount]; }
  __device__ void wait(uint32_t event) const { barriers[event % kCount].wait(event / kCount); }
  __device__ void wait_or_fail(uint32_t event, uint32_t seconds) const {
    barriers[event % kCount].wait_or_fail(event / kCount, seconds);
  }
};

template <int kCapacity>
struct Stream {
  static constexpr int kSlots = 16;

  alignas(128) uint8_t data[kCapacity];
  Barriers<kSlots> landed;
  Barriers<kSlots> operand_landed;  // A stage of weights has its part of the operand, which comes from elsewhere.
  Barriers<kSlots> released;
  uint32_t taken[kSlots];  // Bytes that each entry keeps from others, with those it skipped.

  // Workers read larger weights from global memory themselves, and their entries are empty.
  __device__ static constexpr bool carries(int tile_bytes) {
    return kHopper || 2 * kBandTiles * tile_bytes <= kCapacity;
  }

  __device__ void init(int reading_warps) { landed.init(1), operand_landed.init(1), released.init(reading_warps); }

  class Reader {
   public:
    __device__ explicit Reader(Stream& stream) : stream_(stream) {}

    __device__ uint32_t entry() const { return entry_; }
    __device__ const uint8_t* acquire(uint32_t bytes) {
      if (end_ + bytes > kCapacity) end_ = 0;
      const uint8_t* start = stream_.data + end_;
      end_ += round_up(bytes, 128);
      stream_.landed.wait(entry_);
      return start;
    }
    __device__ void wait_for_operand() const { stream_.operand_landed.wait(entry_); }
    // Call it only once the values loaded from the entry have been used: an arrival does not wait for loads.
    __device__ void release() { stream_.released[entry_++].arrive_for_warp(); }

   private:
    Stream& stream_;
    uint32_t entry_ = 0;
    uint32_t end_ = 0;
  };

  class Writer {
   public:
    __device__ explicit Writer(Stream& stream) : stream_(stream) {}

    __device__ void push(const void* global, uint32_t bytes, Reuse reuse, bool has_operand) {
      uint32_t needed = round_up(bytes, 128);
      if (end_ + bytes > kCapacity) needed = min(needed + kCapacity - end_, kCapacity), end_ = 0;
      if (!kHopper && free_ < needed) prefetch(global, bytes);  // A short queue goes on in L2.
      for (; free_ < needed || entry_ - oldest_ == kSlots; ++oldest_) {
        stream_.released.wait(oldest_);
        free_ += stream_.taken[oldest_ % kSlots];
      }
      if constexpr (!kHopper) __syncwarp();  // A whole warp copies, and a lane may not have read this slot yet.
      free_ -= stream_.taken[entry_ % kSlots] = needed;
      // This much in flight keeps an H100's memory busy. More only lengthens its queues, and every hand-over with them.
      const uint32_t in_flight = bytes > 12 * 1024 ? 2 : 4;
      if (entry_ >= in_flight) stream_.landed.wait(entry_ - in_flight);
      fetch(stream_.landed[entry_], Transfer{stream_.data + end_, global, bytes, reuse});
      if (!has_operand) stream_.operand_landed[entry_].arrive_for_copiers();
      end_ += round_up(bytes, 128);
      ++entry_;
    }

   private:
    Stream& stream_;
    uint32_t entry_ = 0;
    uint32_t oldest_ = 0;
    uint32_t end_ = 0;
    uint32_t free_ = kCapacity;
  };
};

}  // namespace nibble::cuda::decode
