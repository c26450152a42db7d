# The PMH authors' method for this task. `--recipe authors` lays it over the task's config.
# Their warm-up and ramp are 10 and 20 of 36 epochs.
pmh:
  scheme: paired
  fraction: 1
  layers: backbone.network.layer[234]
  distance: pmh_tasks.common.distances.pooled_maps
  stop_gradient: true
  weight: 0.5
  cap: 0.3
  hard_cap: true
  task_mix: 0.2
  warmup: 0.278
  ramp: 0.556
