# A SchNet of a quarter of the width and half the depth, scored on all of the test molecules.
seeds: 3
arms: [erm, augment, augment_full, matched]
model:
  init_args: {width: 32, depth: 3, learning_rate: 5.0e-3}
data:
  init_args: {train_molecules: 16000, batch_size: 32, noise_levels: [0.05, 0.1]}
trainer:
  max_epochs: 1
  limit_val_batches: 0
