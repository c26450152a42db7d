# A pretrained MobileNetV3 on 2,400 of the images at 96 pixels, with the publisher's whole test set.
seeds: 3
arms: [erm, augment, augment_full, matched]
model:
  init_args: {network: mobilenetv3_small_100.lamb_in1k, learning_rate: 1.0e-3}
data:
  init_args: {size: 96, train_images: 2400, num_workers: 0}
trainer:
  max_epochs: 1
  limit_val_batches: 0
  callbacks: []
