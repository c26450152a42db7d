# A reward model trained on RMB, and scored on answers that differ in style and in truth
# data: RMB and RM-Bench (100 MB; bring your own copies)
seed_everything: 0
model:
  class_path: pmh_tasks.preference.model.RewardModel
data:
  class_path: pmh_tasks.preference.rmb.RMBData
  init_args:
    root: data/rmb
pmh:
  nuisance:  # a rewrite's mean token embedding minus the original's
    class_path: pmh_lightning.estimate.Estimated
    init_args: {method: rewrites, source: originals, target: rewrites, dim: -1, rank: 16}
study:
  score: test/accuracy
trainer:
  max_epochs: 1
  accumulate_grad_batches: 8
  gradient_clip_val: 1.0
