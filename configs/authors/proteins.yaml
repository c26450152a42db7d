# The PMH authors' method for this task. `--recipe authors` lays it over the task's config.
# Their warm-up and ramp are 20 and 60 of 120 epochs. The task loss sees no noise.
pmh:
  scheme: paired
  fraction: 1
  nuisance:
    class_path: pmh_lightning.nuisance.Isotropic
    init_args: {sigma: 0.3}
  layers: backbone.gcn.norms.*
  distance: pmh_tasks.common.distances.graphs_nodes_and_edges
  weight: 1.0
  cap: 0.3
  hard_cap: true
  warmup: 0.167
  ramp: 0.5
