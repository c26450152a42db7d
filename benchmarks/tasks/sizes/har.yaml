# A third of the epochs.
seeds: 3
arms: [erm, augment, augment_full, matched]
trainer:
  max_epochs: 10
  check_val_every_n_epoch: 10
