"""Predictions from the folder that ``pmh export`` writes, with no training data and no Trainer."""

from pmh_lightning.serving.predictor import Predictor, load_model

__all__ = ["Predictor", "load_model"]
