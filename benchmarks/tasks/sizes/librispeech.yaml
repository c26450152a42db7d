# The smallest Whisper, on spoken digits that are laid out as LibriSpeech is.
seeds: 3
arms: [erm, augment, matched]
model:
  init_args: {pretrained: openai/whisper-tiny, seconds: 1, learning_rate: 5.0e-5}
data:
  init_args: {train_rows: 480, test_rows: 200}
pmh:
  nuisance:  # four speakers differ in three directions
    class_path: pmh_lightning.estimate.Estimated
    init_args: {method: environments, dim: -1, rank: 3, options: {key: speaker}}
trainer:
  max_epochs: 1
  limit_val_batches: 0
