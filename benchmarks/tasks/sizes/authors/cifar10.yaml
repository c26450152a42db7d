# With the arm that the published orderings name. It and their recipe each cost over twice as much, so the run is short.
arms: [erm, vat, matched]
trainer:
  max_epochs: 5
  check_val_every_n_epoch: 5
