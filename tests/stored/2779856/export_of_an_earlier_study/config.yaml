seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: false
  callbacks: null
  fast_dev_run: false
  max_epochs: 1
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 5
  num_sanity_val_steps: null
  log_every_n_steps: 17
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
  class_path: pmh_tasks.digits.model.DigitsMLP
  init_args:
    width: 6
    learning_rate: 0.003
    side: 8
data:
  class_path: pmh_tasks.digits.data.DigitsData
  init_args:
    batch_size: 128
pmh:
  class_path: pmh_lightning.PMHCallback
  init_args:
    nuisance:
      class_path: pmh_lightning.estimate.resizing.with_ranks_at_gaps
      init_args:
        nuisance:
          class_path: pmh_tasks.digits.shifts.estimated_illumination
          init_args:
            strength: 0.3
            pairs: 200
    encoder: null
    layers: null
    inject: null
    arm: matched
    scheme: mixed
    fraction: 0.25
    weight: 1.0
    warmup: 0
    ramp: null
    cap: null
    normalize: true
    stop_gradient: null
    task_mix: 0.0
    penalty: difference
    signal: null
    unlabelled: null
    seed: null
    unit: rows
monitor:
  class_path: pmh_lightning.GeometryMonitor
  init_args:
    nuisance:
      class_path: pmh_tasks.digits.shifts.illumination
      init_args:
        strength: 0.3
    encoder: null
    layers: null
    inject: null
    tdi_sigma: 0.01
    labels: true
    seed: 0
start_from: null
study:
  shift:
    class_path: pmh_tasks.digits.shifts.illumination
    init_args:
      strength: 0.3
  over_shifts: mean
  score: null
  higher_is_better: null
  baselines: null
  margin: 0.01
  drift_margin: 0.1
  split: test
  agreement: false
  tune: null
