# A pretrained ResNet-18 on a copy with 86 people to train on and 68 to test on.
seeds: 3
arms: [erm, augment, matched]
model:
  init_args: {network: resnet18.a1_in1k, upsampling_width: 64, learning_rate: 3.0e-3}
data:
  init_args: {height: 128, width: 96, batch_size: 16, val_share: 0.1, num_workers: 0}
trainer:
  max_epochs: 40
  check_val_every_n_epoch: 10
  precision: bf16-mixed
