# A pretrained MobileNetV3 on images of 96 × 48 pixels, with all of the data and by the official protocol.
seeds: 3
arms: [erm, augment, matched]
model:
  init_args: {network: mobilenetv3_small_100.lamb_in1k, learning_rate: 1.2e-3}
data:
  init_args: {height: 96, width: 48, batch_size: 64, num_workers: 0}
trainer:
  max_epochs: 3
  limit_val_batches: 0
  callbacks: []
