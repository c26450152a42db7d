from pmh_tasks.vision.shifts import levels

from pmh_lightning.nuisance.corruptions import noise

SHIFTS = levels(noise, 0.01, 0.05, 0.1)
