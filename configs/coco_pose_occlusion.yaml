# Human pose with HRNet-W32, with a nuisance estimated from occlusions
# data: COCO 2017 keypoints (20 GB; downloaded)
seed_everything: 0
model:
  class_path: pmh_tasks.coco_pose.model.PoseEstimator
data:
  class_path: pmh_tasks.coco_pose.data.CocoPoseData
  init_args:
    num_workers: 4
    shifts: [occlusion_0.1, occlusion_0.2, occlusion_0.3, occlusion_0.4]
pmh:
  nuisance:
    class_path: pmh_tasks.coco_pose.shifts.occlusion_directions
study:
  score: test/pck
  higher_is_better: true
trainer:
  max_epochs: 210
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val/pck, mode: max}
