# Handwritten digits under uneven light
# data: none, as scikit-learn ships the digits
seed_everything: 0
model:
  class_path: pmh_tasks.digits.model.DigitsMLP
data:
  class_path: pmh_tasks.digits.data.DigitsData
pmh:  # training knows the light only from an estimate; the test uses the real one
  nuisance:
    class_path: pmh_tasks.digits.shifts.estimated_illumination
monitor:
  nuisance:
    class_path: pmh_tasks.digits.shifts.illumination
study:
  shift:
    class_path: pmh_tasks.digits.shifts.illumination
  margin: 0.01
trainer:
  accelerator: cpu
  max_epochs: 30
  check_val_every_n_epoch: 5
  log_every_n_steps: 17
