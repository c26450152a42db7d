# A six-layer MiniLM on a twentieth of the phrases, scored on all of the test sentences.
seeds: 3
arms: [erm, augment, augment_full, matched]
model:
  init_args: {pretrained: sentence-transformers/all-MiniLM-L6-v2, learning_rate: 1.0e-4}
data:
  init_args: {train_rows: 3200, batch_size: 32}
trainer:
  max_epochs: 1
  limit_val_batches: 0
  callbacks: []
