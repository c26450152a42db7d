"""Feature geometry as torchmetrics classes. ``metrics.functional`` has the same as functions."""

from pmh_lightning.metrics.drift import Drift
from pmh_lightning.metrics.jacobian import JacobianAnisotropy, JacobianNorm
from pmh_lightning.metrics.layout_tdi import LayoutTDI
from pmh_lightning.metrics.tdi import TDI

__all__ = ["TDI", "Drift", "JacobianAnisotropy", "JacobianNorm", "LayoutTDI"]
