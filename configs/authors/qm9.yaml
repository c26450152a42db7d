# The PMH authors' method for this task. `--recipe authors` lays it over the task's config.
# Their warm-up and ramp are 20 and 60 of 100 epochs. The noise is on the atoms' features, and not on their positions.
pmh:
  scheme: paired
  fraction: 1
  inject: schnet.embedding
  layers: [schnet.act, schnet]
  distance: pmh_tasks.common.distances.molecules_atoms_and_output
  stop_gradient: true
  weight: 0.7
  cap: 0.3
  hard_cap: true
  warmup: 0.2
  ramp: 0.6
