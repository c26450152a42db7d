# Person re-identification with ResNet-50, under eight shifts of the queries
# data: Market-1501 (150 MB; bring your own copy)
seed_everything: 0
model:
  class_path: pmh_tasks.market1501.model.ReIdentifier
data:
  class_path: pmh_tasks.market1501.data.Market1501Data
  init_args:
    num_workers: 4
pmh:
  nuisance:
    class_path: pmh_tasks.vision.shifts.pixel_noise
study:
  score: test/rank1
  higher_is_better: true
trainer:
  max_epochs: 60
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val/map, mode: max}
