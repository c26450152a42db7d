"""Feature geometry as functions on tensors."""

from pmh_lightning.metrics.functional.layout import layout_tdi
from pmh_lightning.metrics.functional.movement import drift, tdi

__all__ = ["drift", "layout_tdi", "tdi"]
