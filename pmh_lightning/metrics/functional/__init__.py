"""Feature geometry as functions on tensors."""

from pmh_lightning.metrics.functional.jacobian import jacobian_anisotropy, jacobian_norm
from pmh_lightning.metrics.functional.layout import layout_tdi
from pmh_lightning.metrics.functional.movement import drift, tdi

__all__ = ["drift", "jacobian_anisotropy", "jacobian_norm", "layout_tdi", "tdi"]
