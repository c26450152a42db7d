# A pretrained ResNet-18 on a copy of 1,000 images at 64 pixels, with one seed on each of five folds.
arms: [erm, augment, augment_full, matched]
model:
  init_args: {network: resnet18.a1_in1k, learning_rate: 3.0e-3}
data:
  init_args: {size: 64, partial: true, num_workers: 0}
study:
  folds: 5
trainer:
  max_epochs: 3
  check_val_every_n_epoch: 3
