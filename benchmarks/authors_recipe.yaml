# The PMH authors' CIFAR-10 recipe, to be laid over the cifar10 task. Their 10 + 20 of 60 epochs are given as shares.
pmh:
  scheme: paired
  fraction: 1
  stop_gradient: true
  layers: backbone.layer[234]
  weight: 0.5
  cap: 0.3
  task_mix: 0.2
  warmup: 0.167
  ramp: 0.333
