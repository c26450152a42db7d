# Direct preference optimisation with LoRA, under six styles of one answer
# data: UltraFeedback Binarized (61,135 pairs; downloaded), or your own pairs
seed_everything: 0
model:
  class_path: pmh_tasks.preference.model.DPO
data:
  class_path: pmh_tasks.preference.data.PreferenceData
pmh:
  nuisance:  # a rewrite's mean token embedding minus the original's
    class_path: pmh_lightning.estimate.Estimated
    init_args: {method: rewrites, source: originals, target: rewrites, dim: -1, rank: 16}
  layers: backbone
  scheme: paired  # the loss compares the policy with its reference, so both must read the same tokens
study:
  score: test/accuracy
trainer:
  max_epochs: 1
  accumulate_grad_batches: 8
  gradient_clip_val: 1.0
