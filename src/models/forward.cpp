#include "models/forward.h"

#include <memory>

#include "models/drafter.h"

namespace nibble {

ForwardPass record_forward(const Checkpoint& checkpoint, const ModelConfig& config, int tokens, DraftKind kind,
                           const Checkpoint* drafter_checkpoint) {
  ForwardPass forward;
  Program& program = forward.program;
  Recorder model(program, checkpoint, config);
  const SharedWeight embedding = model.matrix("token_embd.weight");
  const SharedWeight head = config.tied_head ? embedding : model.matrix("output.weight");
  const Tensor stream = program.tensor(config.hidden);
  const Tensor selected = program.tensor(config.hidden);
  forward.logits = program.tensor(config.vocabulary, /*visible=*/true);

  const Target target{model, stream, embedding, head, forward.logits, tokens};
  std::unique_ptr<Drafter> drafter;
  if (kind == DraftKind::kMtp) drafter = make_mtp(target);
  if (kind == DraftKind::kDFlash) drafter = make_dflash(target, program, *drafter_checkpoint);

  model.emit(Embed{embedding, stream});
  if (drafter) drafter->observe(0);
  for (int layer = 0; layer < config.layers; ++layer) {
    model.layer(layer, stream);
    if (drafter) drafter->observe(layer + 1);
  }
  model.emit(Select{stream, selected});
  model.emit(
      Linear{.in = selected, .norm = model.norm("output_norm.weight"), .segments = {head}, .out = forward.logits});
  model.emit(Sample{forward.logits, tokens});

  if (drafter) {
    program.first_draft_op = program.model_ops();
    forward.draft = drafter->record_pass();
  }
  return forward;
}

}  // namespace nibble
