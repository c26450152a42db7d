# Enzymes or not with a graph network, under feature noise and dropped edges
# data: PROTEINS (1,113 graphs; downloaded)
seed_everything: 0
model:
  class_path: pmh_tasks.proteins.model.ProteinsGCN
data:
  class_path: pmh_tasks.proteins.data.ProteinsData
pmh:
  nuisance: &noise
    class_path: pmh_lightning.nuisance.Isotropic
    init_args: {sigma: 0.1}
monitor:
  nuisance: *noise
study:
  score: test/accuracy
  margin: 0.01
trainer:
  max_epochs: 100
  gradient_clip_val: 1.0
  check_val_every_n_epoch: 10
  log_every_n_steps: 14
