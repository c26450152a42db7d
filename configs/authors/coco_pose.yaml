# The PMH authors' method for this task. `--recipe authors` lays it over the task's config.
# Their ramp is 10 of 30 epochs.
pmh:
  scheme: paired
  fraction: 1
  nuisance:
    class_path: pmh_tasks.coco_pose.shifts.occlusion_and_noise
    init_args: {sigma: 0.15}
  layers: backbone.network.[ls]*[234]  # a ResNet's layers, or an HRNet's stages
  distance: pmh_tasks.common.distances.pooled_maps
  weight: 0.3
  cap: 0.3
  hard_cap: true
  task_mix: 0.5
  ramp: 0.333
