# 14 findings in chest X-rays with ResNet-50, under the worst of 13 shifts
# data: NIH ChestX-ray14 (45 GB; bring your own copy)
seed_everything: 0
model:
  class_path: pmh_tasks.chestxray.model.ChestXrayClassifier
data:
  class_path: pmh_tasks.chestxray.data.ChestXrayData
  init_args:
    num_workers: 4
pmh:
  nuisance:
    class_path: pmh_tasks.vision.shifts.pixel_noise
study:
  score: test/auroc
  over_shifts: worst
trainer:
  max_epochs: 30
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val/auroc, mode: max}
