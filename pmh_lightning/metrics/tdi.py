from pmh_lightning.metrics.base import LayerRatioMetric
from pmh_lightning.metrics.functional.movement import Layers, _tdi_update


class TDI(LayerRatioMetric):
    """Σ‖Δφ‖² / Σ‖φ‖² over all rows seen. Given lists of layers, the mean over layers. It needs no labels.

    >>> import torch
    >>> TDI()(torch.tensor([[2.0, 0.0]]), torch.tensor([[2.0, 1.0]]))
    tensor(0.2500)
    """

    def update(self, clean: Layers, perturbed: Layers) -> None:
        self._add(_tdi_update(clean, perturbed))
