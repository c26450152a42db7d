# Small photographs with ResNet-18, under pixel noise
# data: CIFAR-10 (170 MB; downloaded)
seed_everything: 0
model:
  class_path: pmh_tasks.cifar10.model.ResNet18
data:
  class_path: pmh_tasks.cifar10.data.CIFAR10Data
pmh:
  nuisance:
    class_path: pmh_tasks.cifar10.shifts.pixel_noise
monitor:
  nuisance:
    class_path: pmh_tasks.cifar10.shifts.pixel_noise
study:
  shift:
    class_path: pmh_tasks.cifar10.shifts.pixel_noise
  margin: 0.01
trainer:
  max_epochs: 100
