# The PMH authors' method for this task. `--recipe authors` lays it over the task's config.
# Their warm-up and ramp are 10 and 20 of 100 epochs.
pmh:
  scheme: paired
  fraction: 1
  nuisance:
    class_path: pmh_tasks.cifar10.shifts.pixel_noise
    init_args: {sigma: 0.12}
  layers: backbone.blocks.[345]
  distance: pmh_tasks.common.distances.class_tokens
  stop_gradient: true
  weight: 0.5
  cap: 0.3
  hard_cap: true
  task_mix: 0.25
  warmup: 0.1
  ramp: 0.2
