"""Nuisances estimated from data."""

from pmh_lightning.estimate.pairs import from_pairs

__all__ = ["from_pairs"]
