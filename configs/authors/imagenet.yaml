# The PMH authors' method for this task. `--recipe authors` lays it over the task's config.
# The task loss sees no noise.
pmh:
  scheme: paired
  fraction: 1
  layers: backbone
  weight: 0.3
  cap: 0.3
  ramp: 0
