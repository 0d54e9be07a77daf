// DeltaNet in its recurrent form. The state's value dimensions are independent and lie across the lanes, and a chunk
// of them stays in the first-level cache for a whole span.

void convolve(const float* const* inputs, const float* taps, int channels, int begin, int end, float* out) {
  for (int i = begin; i < end; i += kLanes) {
    Reals sum = all(0);
    NIBBLE_UNROLLED(tap, DeltaNet::kTaps) {
      if (inputs[tap]) sum = hn::MulAdd(load(taps + tap * channels, i, end), load(inputs[tap], i, end), sum);
    }
    store(sum * sigmoid(sum), out, i, end);
  }
}

using Chunk = Reals[kChunkVectors];

// S ← decay · S + u kᵀ, for one chunk.
struct Update {
  float decay;
  const float* k;
  Chunk u;
};

// One pass over a chunk of the state, which applies an update and multiplies the result by the next row's q and k.
// kCold says that the chunk comes from memory.
template <bool kCold>
HWY_INLINE void sweep(const float* from, float* to, int key_size, const Update& update, const float* q, const float* k,
                      Chunk& with_q, Chunk& with_k) {
  NIBBLE_UNROLLED(vector, kChunkVectors) { with_q[vector] = with_k[vector] = all(0); }
  for (int key = 0; key < key_size; ++key, from += kChunkCols, to += kChunkCols) {
    if constexpr (kCold) prefetch(from + kAheadBytes / sizeof(float), kChunkCols * sizeof(float));
    const Reals factors[3] = {all(update.k[key]), all(q[key]), all(k[key])};
    NIBBLE_UNROLLED(vector, kChunkVectors) {
      const Reals state = hn::MulAdd(update.u[vector], factors[0], load(from + vector * kLanes) * all(update.decay));
      store(state, to + vector * kLanes);
      with_q[vector] = hn::MulAdd(state, factors[1], with_q[vector]);
      with_k[vector] = hn::MulAdd(state, factors[2], with_k[vector]);
    }
  }
}

// A row's output comes from the state before its update, as decay · S q + u (k · q). So the last decode row needs no
// pass of its own: its update waits in the journal.
void recur_chunk(const Recurrence& head, int col) {
  const int padded_size = round_up(head.value_size, kStripCols);
  const int update_size = update_floats(head.key_size, head.value_size);
  float* state = head.state + col * head.key_size;
  Chunk with_q;
  Chunk with_k;

  // With nothing pending, an update that changes nothing gives the first row its products.
  Update update = {1, head.k, {}};
  for (int row = 0; row < std::max(head.pending, 1); ++row) {
    if (head.pending > 0) {
      const float* entry = head.journal + row * update_size;
      update = {entry[padded_size + head.key_size], entry + padded_size};
      NIBBLE_UNROLLED(vector, kChunkVectors) { update.u[vector] = load(entry + col + vector * kLanes); }
    }
    sweep</*kCold=*/true>(state, state, head.key_size, update, head.q, head.k, with_q, with_k);
  }

  for (int row = 0; row < head.rows; ++row) {
    const int64_t at = row * head.stride;
    const bool last = row + 1 == head.rows;
    const int64_t next = last ? at : at + head.stride;
    float* out = head.out + row * head.out_stride;
    prefetch(head.q + next + head.stride, head.key_size * sizeof(float));
    prefetch(head.k + next + head.stride, head.key_size * sizeof(float));
    prefetch(head.v + next + col, kChunkCols * sizeof(float));
    prefetch(out + head.out_stride + col, kChunkCols * sizeof(float));
    hwy::Prefetch(head.gates + next);

    const float* gates = head.gates + at;
    update = {gates[Recurrence::kDecay], head.k + at};
    NIBBLE_UNROLLED(vector, kChunkVectors) {
      const int index = col + vector * kLanes;
      const Reals v = load(head.v + at, index, head.value_size);
      const Reals u = update.u[vector] =
          all(gates[Recurrence::kBeta]) * hn::NegMulAdd(all(update.decay), with_k[vector], v);
      store(hn::MulAdd(u, all(gates[Recurrence::kOverlap]), with_q[vector] * all(update.decay)), out, index,
            head.value_size);
      if (head.trial) store(u, head.journal + row * update_size + index);
    }
    if (last && head.trial) return;
    float* advanced = head.trial ? head.trial : state;
    sweep</*kCold=*/false>(state, advanced, head.key_size, update, head.q + next, head.k + next, with_q, with_k);
    state = advanced;
  }
}

void recur(const Recurrence& head) {
  for (int col = 0; col < head.value_size; col += kChunkCols) recur_chunk(head, col);
  // Only now has every chunk finished with the pending keys and decays.
  for (int row = 0; head.trial && row < head.rows; ++row) {
    float* k =
        head.journal + row * update_floats(head.key_size, head.value_size) + round_up(head.value_size, kStripCols);
    std::copy_n(head.k + row * head.stride, head.key_size, k);
    k[head.key_size] = head.gates[row * head.stride + Recurrence::kDecay];
  }
}
