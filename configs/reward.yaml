# A reward model on a causal language model, under six styles of one answer
# data: UltraFeedback Binarized (61,135 pairs; downloaded), or your own pairs
seed_everything: 0
model:
  class_path: pmh_tasks.preference.model.RewardModel
data:
  class_path: pmh_tasks.preference.data.PreferenceData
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
