# Human pose with HRNet-W32, under noise and occlusion
# data: COCO 2017 keypoints (20 GB; downloaded)
seed_everything: 0
model:
  class_path: pmh_tasks.coco_pose.model.PoseEstimator
data:
  class_path: pmh_tasks.coco_pose.data.CocoPoseData
  init_args:
    num_workers: 4
pmh:
  nuisance:
    class_path: pmh_tasks.coco_pose.shifts.occlusion_and_noise
study:
  score: test/pck
  higher_is_better: true
trainer:
  max_epochs: 210
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val/pck, mode: max}
