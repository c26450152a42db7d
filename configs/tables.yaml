# Your own classification problem, from two tables
# data: pmh study SOURCE.csv DEPLOYMENT.csv --label COLUMN
seed_everything: 0
model:
  class_path: pmh_lightning.domains.tables.network.TableMLP
  init_args: {learning_rate: 0.004}
data:
  class_path: pmh_lightning.domains.tables.data.TableData
  init_args: {batch_size: 128}
pmh:
  nuisance:
    class_path: pmh_lightning.estimate.Estimated
    init_args: {method: domains, target: target_set}
study:
  agreement: true
trainer:
  devices: 1
  max_steps: 200
  check_val_every_n_epoch: null
  val_check_interval: 200
