# A quarter of the width at half the resolution, for a twentieth of the epochs.
seeds: 3
arms: [erm, augment, augment_full, matched]
model:
  init_args: {width: 16, stem_stride: 2, learning_rate: 0.2}
trainer:
  max_epochs: 5
  limit_val_batches: 0
