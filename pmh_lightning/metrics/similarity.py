from typing import Any

import torch
from torch import Tensor

from pmh_lightning.errors import PMHError
from pmh_lightning.metrics.base import LayerRatioMetric, TableMetric
from pmh_lightning.metrics.functional.jacobian import EncoderFunction
from pmh_lightning.metrics.functional.similarity import _alignment, _cka_rows, _saliency_update

_WIDEST = 8192


class LinearCKA(TableMetric):
    """Linear centred kernel alignment between two sets of features of the same rows, in O(d²) memory.

    >>> x = torch.tensor([[0.0, 1.0], [2.0, 0.0], [1.0, 3.0]])
    >>> LinearCKA()(x, 5 - 2 * x.flip(1))
    tensor(1.)
    """

    higher_is_better = True
    plot_upper_bound = 1.0

    _least_dtype = torch.float64

    split: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("split", torch.tensor(0), dist_reduce_fx="max")

    def update(self, clean: Tensor, perturbed: Tensor) -> None:
        a, b = _cka_rows(clean, perturbed)
        if a.shape[1] + b.shape[1] > _WIDEST:
            raise PMHError(
                f"LinearCKA keeps a square matrix, so its two widths may add up to {_WIDEST}, and they are "
                f"{a.shape[1]} and {b.shape[1]}. Pool the features, or give all rows to functional.linear_cka."
            )
        # The column of ones makes the same matrix hold the count and the sums.
        joined = torch.cat([a.new_ones(len(a), 1), a, b], dim=1)
        self._add(joined.T @ joined)
        self.split = torch.full_like(self.split, a.shape[1])

    def compute(self) -> Tensor:
        if self.width == 0:
            return torch.full((), torch.nan, device=self.device)
        sums, split = self._table().sum(dim=0).view(int(int(self.width) ** 0.5), -1), int(self.split)
        centred = sums[1:, 1:] - sums[1:, :1] * sums[:1, 1:] / sums[0, 0]
        return _alignment(centred[:split, :split], centred[:split, split:], centred[split:, split:])


class SaliencyStability(LayerRatioMetric):
    """The mean cosine between the saliency maps of x and x + δ: |∂output / ∂input|, for x's highest output.

    >>> SaliencyStability()(lambda x: x.square(), torch.tensor([[1.0, 0.0]]), torch.tensor([[1.0, 5.0]]))
    tensor(1.)
    """

    higher_is_better = True
    plot_upper_bound = 1.0

    def update(self, model: EncoderFunction, x: Tensor, delta: Tensor) -> None:
        self._add(_saliency_update(model, x, delta))
