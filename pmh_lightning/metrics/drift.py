from pmh_lightning.metrics.base import LayerRatioMetric
from pmh_lightning.metrics.functional.movement import Layers, _drift_update


class Drift(LayerRatioMetric):
    """The mean distance between L2-normalised features, from 0 to 2. Given lists of layers, the mean over layers.

    >>> import torch
    >>> Drift()(torch.tensor([[1.0, 0.0]]), torch.tensor([[-5.0, 0.0]]))
    tensor(2.)
    """

    plot_upper_bound = 2.0

    def update(self, clean: Layers, perturbed: Layers) -> None:
        self._add(_drift_update(clean, perturbed))
