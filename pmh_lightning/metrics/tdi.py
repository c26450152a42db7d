from pmh_lightning.metrics.base import LayerRatioMetric
from pmh_lightning.metrics.functional.movement import Layers, _tdi_update


class TDI(LayerRatioMetric):
    """The Trajectory Deviation Index: how far features move under a perturbation, relative to their size.

    It is the sum of squared feature changes over the sum of squared features, Σ‖Δφ‖² / Σ‖φ‖². 0 means that the features
    hold still. It needs no labels. Given lists of layers, it is the mean over the layers.

    Args:
        **kwargs: Further options of ``torchmetrics.Metric``, such as ``sync_on_compute``.

    Example:
        >>> import torch
        >>> TDI()(torch.tensor([[2.0, 0.0]]), torch.tensor([[2.0, 1.0]]))
        tensor(0.2500)
    """

    def update(self, clean: Layers, perturbed: Layers) -> None:
        """Add a batch of features to the metric.

        Args:
            clean: The features of the clean inputs, of shape ``(batch, ...)``, or a list with one such tensor for each
                layer.
            perturbed: The features of the same inputs after the perturbation, with the shapes of ``clean``.

        Raises:
            PMHError: If the shapes of the features differ.
        """
        self._add(_tdi_update(clean, perturbed))
