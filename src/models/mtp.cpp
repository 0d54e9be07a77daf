// Multi-token prediction: one more layer, which takes a token's embedding and the hidden state of the position before,
// and predicts the token after. A pair sits at its token's position. RoPE sees only distances, so that is as good as
// the usual numbering by the hidden state, and it keeps each page a function of the tokens up to its end.
#include "core/error.h"
#include "models/drafter.h"

namespace nibble {
namespace {

Tensor start_pair(Recorder& model, Tensor embedded) {
  const Tensor pair = model.tensor(2 * embedded.cols);
  model.emit(Normalize{embedded, model.norm(model.config().layers, "nextn.enorm"), pair, 0});
  return pair;
}

void finish_pair(Recorder& model, Tensor pair, Tensor state, Tensor out) {
  const int block = model.config().layers;
  model.emit(Normalize{state, model.norm(block, "nextn.hnorm"), pair, state.cols});
  model.emit(Linear{.in = pair, .segments = {model.matrix(block_tensor(block, "nextn.eh_proj.weight"))}, .out = out});
}

// With the state that the target's stream had at the position before. Returns the operator that remembers it.
int finish_pair_from_target(Recorder& model, Tensor pair, Tensor stream, Tensor out) {
  const Tensor state = model.tensor(stream.cols);
  const Tensor before = model.tensor(stream.cols);
  model.emit(Normalize{stream, model.norm("output_norm.weight"), state});
  const int memory = model.emit(Shift{state, before});
  finish_pair(model, pair, before, out);
  return memory;
}

class Mtp final : public Drafter {
 public:
  explicit Mtp(const Target& target)
      : target_(target), model_(target.recorder), block_(model_.config().layers), hidden_(model_.config().hidden) {}

  void observe(int layers) override {
    if (layers == 0) pair_ = start_pair(model_, target_.stream);
    if (layers < block_) return;
    const Tensor stream = model_.tensor(hidden_);
    memory_ = finish_pair_from_target(model_, pair_, target_.stream, stream);
    cache_ = model_.fill_cache(block_, stream, model_.norm(block_, "attn_norm"));
  }

  // The layer's own result stands in for the hidden state of a drafted position.
  DraftPass record_pass() override {
    model_.start_pass();
    const Tensor stream = model_.tensor(hidden_, /*visible=*/true);
    const Tensor state = model_.tensor(hidden_);
    model_.emit(Embed{target_.embedding, stream});
    model_.emit(Shift{.out = state, .state_of = memory_});
    finish_pair(model_, start_pair(model_, stream), state, stream);
    model_.attention(block_, model_.residual(stream, block_, "attn_norm"), {.first = 1}, cache_);
    model_.feed_forward(block_, model_.residual(stream, block_, model_.config().feed_forward_norm));

    const Norm last_norm = model_.norm(block_, "nextn.shared_head_norm");
    model_.emit(Linear{.in = stream, .norm = last_norm, .segments = {target_.head}, .out = target_.logits});
    model_.emit(Normalize{stream, last_norm, state});
    model_.emit(Shift{.in = state, .state_of = memory_});
    Propose proposal = target_.proposal(Propose::kMaxCandidates);
    proposal.ahead = true;
    model_.emit(proposal);
    return {.stream = stream, .candidates = proposal.out};
  }

 private:
  const Target& target_;
  Recorder& model_;
  int block_;
  int hidden_;
  Tensor pair_;
  int memory_ = 0;  // These two are operators of the target's pass.
  int cache_ = 0;
};

}  // namespace

std::unique_ptr<Drafter> make_mtp(const Target& target) {
  if (target.recorder.config().mtp_layers == 0) {
    throw InvalidInput("the model has no MTP block to draft with; use --draft ngram or name a drafter");
  }
  return std::make_unique<Mtp>(target);
}

void record_mtp_input(Recorder& model, Tensor embedded, Tensor stream) {
  finish_pair_from_target(model, start_pair(model, embedded), stream, stream);
}

}  // namespace nibble
