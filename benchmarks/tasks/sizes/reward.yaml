# Pythia-70M on the beginnings of the answers that PandaLM's annotators judged.
seeds: 3
arms: [erm, augment, matched]
model:
  init_args: {pretrained: EleutherAI/pythia-70m, max_tokens: 64, learning_rate: 3.0e-4}
data:
  init_args: {batch_size: 8}
trainer:
  accumulate_grad_batches: 1
  limit_val_batches: 0
