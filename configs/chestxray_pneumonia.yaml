# Pneumonia in children's chest X-rays with ResNet-50, under the worst of 13 shifts
# data: the pneumonia X-rays of Kermany et al. (1.2 GB; bring your own copy)
seed_everything: 0
model:
  class_path: pmh_tasks.chestxray.model.PneumoniaClassifier
data:
  class_path: pmh_tasks.chestxray.pneumonia.PneumoniaData
  init_args:
    num_workers: 4
pmh:
  nuisance:
    class_path: pmh_tasks.vision.shifts.pixel_noise
study:
  score: test/accuracy
  over_shifts: worst
trainer:
  max_epochs: 30
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val/accuracy, mode: max}
