# A pretrained ResNet-18 at a quarter of the resolution, on all of the data and by the official protocol.
seeds: 3
arms: [erm, augment, matched]
model:
  init_args: {network: resnet18.a1_in1k, learning_rate: 3.0e-3}
data:
  init_args: {height: 64, width: 32, batch_size: 64, num_workers: 0}
trainer:
  max_epochs: 3
  precision: bf16-mixed
