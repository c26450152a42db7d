from typing import Any

import torch
from torch import Tensor

from pmh_lightning.metrics.base import TableMetric
from pmh_lightning.metrics.functional.layout import _layout_compute, _layout_update


class LayoutTDI(TableMetric):
    """How tightly the classes cluster: the mean distance within a class over that between class centroids.

    A lower value means better separated classes. The metric keeps the features of every sample until it is reset.

    Args:
        normalize: Whether each sample's features are scaled to unit length first. The distance within a class is then
            its root mean square distance, and all classes count equally.
        **kwargs: Further options of ``torchmetrics.Metric``, such as ``sync_on_compute``.

    Example:
        >>> LayoutTDI()(torch.tensor([[0.0], [1.0], [4.0], [5.0]]), torch.tensor([0, 0, 1, 1]))
        tensor(0.2500)
    """

    def __init__(self, normalize: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.normalize = normalize

    def update(self, features: Tensor, labels: Tensor) -> None:
        """Add a batch of features and their classes to the metric.

        Args:
            features: The features, of shape ``(batch, ...)``.
            labels: The integer class of each sample, of shape ``(batch,)``.

        Raises:
            PMHError: If ``labels`` does not hold one integer for each sample.
        """
        features, labels = _layout_update(features, labels)
        # Labels may be identifiers too large for a float, so each is stored as three exact 22-bit parts.
        parts = [(labels.long() >> shift) % 2**22 for shift in (0, 22, 44)]
        self._append(torch.column_stack([*parts, features]))

    def compute(self) -> Tensor:
        """Compute the metric over all samples seen since the last reset.

        Returns:
            A scalar tensor. It is NaN unless there are two classes or more, and one of them has two samples.
        """
        table = self._table()
        low, middle, high = table[:, :3].long().reshape(len(table), 3).T
        return _layout_compute(table[:, 3:], low + (middle << 22) + (high << 44), self.normalize)
