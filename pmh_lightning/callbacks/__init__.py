"""The Lightning callbacks, and the only code that hooks a model."""

from pmh_lightning.callbacks.monitor import GeometryMonitor
from pmh_lightning.callbacks.pmh import PMHCallback

__all__ = ["GeometryMonitor", "PMHCallback"]
