# The energy of small molecules with SchNet, under noise on their atoms' positions
# data: QM9 (130,831 molecules; downloaded)
seed_everything: 0
model:
  class_path: pmh_tasks.qm9.model.MoleculeRegressor
data:
  class_path: pmh_tasks.qm9.data.QM9Data
pmh:
  nuisance: &noise
    class_path: pmh_lightning.nuisance.Isotropic
    init_args: {sigma: 0.05}
  inject: input:pos
monitor:
  nuisance: *noise
  inject: input:pos
study:
  margin: 1.0
trainer:
  max_epochs: 100
  gradient_clip_val: 1.0
