"""Metrics of how features move, as functions on tensors."""

from pmh_lightning.metrics.functional.jacobian import jacobian_anisotropy, jacobian_norm
from pmh_lightning.metrics.functional.layout import layout_tdi
from pmh_lightning.metrics.functional.movement import drift, tdi
from pmh_lightning.metrics.functional.ratios import blind_spot_ratio, nuisance_to_signal, path_length_ratio
from pmh_lightning.metrics.functional.similarity import linear_cka, saliency_stability

__all__ = [
    "blind_spot_ratio",
    "drift",
    "jacobian_anisotropy",
    "jacobian_norm",
    "layout_tdi",
    "linear_cka",
    "nuisance_to_signal",
    "path_length_ratio",
    "saliency_stability",
    "tdi",
]
