from typing import Any

import torch
from torch import Tensor

from pmh_lightning.metrics.base import TableMetric
from pmh_lightning.metrics.functional.layout import _layout_compute, _layout_update


class LayoutTDI(TableMetric):
    """The mean distance within a class / the mean distance between class centroids. It keeps every row it sees.

    Args:
        normalize: L2-normalise the rows, and take the mean over classes of their root mean square distance.

    >>> LayoutTDI()(torch.tensor([[0.0], [1.0], [4.0], [5.0]]), torch.tensor([0, 0, 1, 1]))
    tensor(0.2500)
    """

    def __init__(self, normalize: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.normalize = normalize

    def update(self, features: Tensor, labels: Tensor) -> None:
        features, labels = _layout_update(features, labels)
        # Labels may be identifiers too large for a float, so each is stored as three exact 22-bit parts.
        parts = [(labels.long() >> shift) % 2**22 for shift in (0, 22, 44)]
        self._append(torch.column_stack([*parts, features]))

    def compute(self) -> Tensor:
        table = self._table()
        low, middle, high = table[:, :3].long().reshape(len(table), 3).T
        return _layout_compute(table[:, 3:], low + (middle << 22) + (high << 44), self.normalize)
