# Pythia-14M on the beginnings of some of RMB's answers.
seeds: 3
arms: [erm, augment, matched]
model:
  init_args: {pretrained: EleutherAI/pythia-14m, max_tokens: 96, learning_rate: 1.0e-3}
data:
  init_args: {batch_size: 8, train_rows: 1600, test_rows: 600}
trainer:
  accumulate_grad_batches: 1
  limit_val_batches: 0
