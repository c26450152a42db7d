# Depth from one photograph with ResNet-50 and a feature pyramid, under photometric changes
# data: NYU Depth v2 (bring your own copy)
seed_everything: 0
model:
  class_path: pmh_tasks.depth.model.DepthEstimator
data:
  class_path: pmh_tasks.depth.data.NYUDepthData
  init_args:
    num_workers: 4
pmh:
  nuisance:
    class_path: pmh_tasks.depth.shifts.photometric_directions
study:
  score: test/abs_rel
  higher_is_better: false
  margin: 0.002
trainer:
  max_epochs: 30
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val/abs_rel, mode: min}
