"""Metrics of how features move, as torchmetrics classes. ``metrics.functional`` has each one as a function."""

from pmh_lightning.metrics.drift import Drift
from pmh_lightning.metrics.jacobian import JacobianAnisotropy, JacobianNorm
from pmh_lightning.metrics.layout_tdi import LayoutTDI
from pmh_lightning.metrics.ratios import BlindSpotRatio, NuisanceToSignal, PathLengthRatio
from pmh_lightning.metrics.similarity import LinearCKA, SaliencyStability
from pmh_lightning.metrics.tdi import TDI

__all__ = [
    "TDI",
    "BlindSpotRatio",
    "Drift",
    "JacobianAnisotropy",
    "JacobianNorm",
    "LayoutTDI",
    "LinearCKA",
    "NuisanceToSignal",
    "PathLengthRatio",
    "SaliencyStability",
]
