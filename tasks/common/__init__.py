"""What the tasks share. A task of your own may subclass these base classes."""

from pmh_tasks.common.classifier import Classifier
from pmh_tasks.common.scored import ScoredModule
from pmh_tasks.common.splits import Shifted, SplitDataModule

__all__ = ["Classifier", "ScoredModule", "Shifted", "SplitDataModule"]
