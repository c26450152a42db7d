# The PMH authors' method for this task. `--recipe authors` lays it over the task's config.
# The noise comes after the embedding layer's LayerNorm, and the task loss sees none.
pmh:
  scheme: paired
  fraction: 1
  inject: backbone.transformer.embeddings
  layers: backbone
  weight: 0.3
  cap: 0.3
  ramp: 0
