seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: false
  callbacks:
  - class_path: pmh_lightning.callbacks.Projection
    init_args:
      nuisance:
        class_path: pmh_lightning.estimate.Estimated
        init_args:
          method: domains
          source: train
          target: target_set
          rank: null
          allocation: proportional
          dim: null
          rows: 4096
          refresh: null
          options: null
      encoder: null
      inject: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 20
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 250
  check_val_every_n_epoch: null
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: pmh_tasks.own.model.TableMLP
  init_args:
    width: 4
    learning_rate: 0.05
    weight_decay: 0.01
    features: null
    classes: null
data:
  class_path: pmh_tasks.own.tables.TableData
  init_args:
    source: source.csv
    deployment: deployment.csv
    label: label
    ignore: null
    categories: null
    decimal: null
    pool_share: 0.4
    batch_size: 64
pmh: null
monitor: null
start_from: null
study:
  shift: null
  over_shifts: mean
  score: null
  higher_is_better: null
  baselines: null
  margin: 0.01
  drift_margin: 0.1
  split: test
  agreement: true
  tune: null
