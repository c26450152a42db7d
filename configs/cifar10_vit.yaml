# The geometry of a small ViT's features, under pixel noise
# data: CIFAR-10 (170 MB; downloaded)
seed_everything: 0
model:
  class_path: pmh_tasks.cifar10.vit.SmallViT
data:
  class_path: pmh_tasks.cifar10.data.CIFAR10Data
  init_args: {batch_size: 512}
pmh:
  nuisance: &noise
    class_path: pmh_tasks.cifar10.shifts.pixel_noise
monitor:
  nuisance: *noise
study:
  margin: 0.01
trainer:
  max_epochs: 100
  gradient_clip_val: 1.0
  callbacks:
    - class_path: pmh_tasks.cifar10.jacobian.LogitJacobian
