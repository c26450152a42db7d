from pmh_lightning.metrics.base import LayerRatioMetric
from pmh_lightning.metrics.functional.movement import Layers, _drift_update


class Drift(LayerRatioMetric):
    """The mean distance between clean and perturbed features, after each sample's are scaled to unit length.

    It runs from 0, where the features hold still, to 2, where they point the opposite way. It needs no labels. Given
    lists of layers, it is the mean over the layers.

    Args:
        **kwargs: Further options of ``torchmetrics.Metric``, such as ``sync_on_compute``.

    Example:
        >>> import torch
        >>> Drift()(torch.tensor([[1.0, 0.0]]), torch.tensor([[-5.0, 0.0]]))
        tensor(2.)
    """

    plot_upper_bound = 2.0

    def update(self, clean: Layers, perturbed: Layers) -> None:
        """Add a batch of features to the metric.

        Args:
            clean: The features of the clean inputs, of shape ``(batch, ...)``, or a list with one such tensor for each
                layer.
            perturbed: The features of the same inputs after the perturbation, with the shapes of ``clean``.

        Raises:
            PMHError: If the shapes of the features differ.
        """
        self._add(_drift_update(clean, perturbed))
