# ResNet-18 on CIFAR-10 under Gaussian pixel noise. This is the full recipe, for a GPU; docs/tasks.md has a reduced one.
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
