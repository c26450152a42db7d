"""Invariance after training, from a small network that is fitted on top of a frozen encoder."""

from pmh_lightning.adapters.adapter import Adapter
from pmh_lightning.adapters.comparison import compare
from pmh_lightning.adapters.encoders import pretrained
from pmh_lightning.adapters.features import Features, extract
from pmh_lightning.adapters.measures import Damage, damage
from pmh_lightning.adapters.result import Comparison
from pmh_lightning.adapters.settings import Settings
from pmh_lightning.adapters.training import fit

__all__ = [
    "Adapter",
    "Comparison",
    "Damage",
    "Features",
    "Settings",
    "compare",
    "damage",
    "extract",
    "fit",
    "pretrained",
]
