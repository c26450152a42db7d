# The task's ResNet-18 at half the resolution, for a sixth of the epochs.
seeds: 3
arms: [erm, augment, matched, batch_norm]
data:
  init_args: {size: 64}
trainer:
  max_epochs: 5
  limit_val_batches: 0
