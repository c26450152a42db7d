# A pretrained ResNet-18 on crops of 160 × 128 pixels, from two small copies of the data.
seeds: 3
arms: [erm, augment, augment_full, matched]
model:
  init_args: {network: resnet18.a1_in1k, upsampling_width: 64, learning_rate: 2.0e-3}
data:
  init_args: {height: 160, width: 128, batch_size: 8, jitter: 0.3, num_workers: 0}
trainer:
  max_epochs: 8
  check_val_every_n_epoch: 8
