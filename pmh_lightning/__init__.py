"""Penalise how far an encoder's features move under label-preserving nuisance, with one Lightning callback."""

from pmh_lightning import estimate
from pmh_lightning.callbacks import GeometryMonitor, PMHCallback

__all__ = ["GeometryMonitor", "PMHCallback", "estimate"]
