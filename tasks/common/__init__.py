"""What the tasks share. A task of your own may subclass these base classes."""

from pmh_lightning.bases import Classifier, ScoredModule, Shifted, SplitDataModule

__all__ = ["Classifier", "ScoredModule", "Shifted", "SplitDataModule"]
