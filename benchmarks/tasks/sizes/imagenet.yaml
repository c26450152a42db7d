# The pretrained ViT-B/16 at 80 pixels, on ten classes of Tiny ImageNet with all of their test images.
seeds: 3
arms: [erm, augment, augment_full, matched]
model:
  init_args: {learning_rate: 2.0e-4}
data:
  init_args: {size: 80, classes: 10, train_per_class: 40, batch_size: 16, shifts: [noise_0.1], num_workers: 0}
trainer:
  max_epochs: 1
  limit_val_batches: 0
