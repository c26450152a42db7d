"""The base classes and schedules of tasks, whether they are built in or your own."""

from pmh_lightning.bases.data import Shifted, SplitDataModule
from pmh_lightning.bases.modules import Classifier, ScoredModule, shift_names
from pmh_lightning.bases.schedules import adamw_on_a_cosine, adamw_on_a_line, one_cycle

__all__ = [
    "Classifier",
    "ScoredModule",
    "Shifted",
    "SplitDataModule",
    "adamw_on_a_cosine",
    "adamw_on_a_line",
    "one_cycle",
    "shift_names",
]
