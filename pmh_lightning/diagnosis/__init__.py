"""The diagnosis, which finds where a trained model is fragile, with no training."""

from pmh_lightning.diagnosis.result import Diagnosis, Measurement
from pmh_lightning.diagnosis.runner import diagnose

__all__ = ["Diagnosis", "Measurement", "diagnose"]
