# Half of the width for half of the epochs, with one seed on each of the ten folds.
arms: [erm, augment, augment_full, matched]
model:
  init_args: {width: 64}
study:
  folds: 10
trainer:
  max_epochs: 50
  check_val_every_n_epoch: 50
