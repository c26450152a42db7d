from typing import Any

import torch
from torch import Tensor

from pmh_lightning.errors import PMHError
from pmh_lightning.metrics.base import LayerRatioMetric, TableMetric
from pmh_lightning.metrics.functional.jacobian import EncoderFunction
from pmh_lightning.metrics.functional.similarity import _alignment, _cka_rows, _saliency_update

_WIDEST = 8192


class LinearCKA(TableMetric):
    """Linear centred kernel alignment (Kornblith et al., 2019), a similarity of two sets of features.

    It runs from 0 to 1, and is 1 if the sets differ only by a rotation, a scale and an offset. Its memory grows with
    the square of the features' width, and not with the number of samples.

    Args:
        **kwargs: Further options of ``torchmetrics.Metric``, such as ``sync_on_compute``.

    Example:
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
        """Add a batch of features to the metric.

        Args:
            clean: The first set of features, of shape ``(batch, ...)``.
            perturbed: The second set of features of the same samples. Its width may differ from that of ``clean``.

        Raises:
            PMHError: If the two sets differ in their number of samples, or if their widths add up to more than 8,192.
        """
        a, b = _cka_rows(clean, perturbed)
        if a.shape[1] + b.shape[1] > _WIDEST:
            raise PMHError(
                f"LinearCKA keeps a square matrix, so its two widths may add up to at most {_WIDEST}, but they are "
                f"{a.shape[1]} and {b.shape[1]}. Pool the features, or give all samples at once to "
                "`functional.linear_cka`."
            )
        # The column of ones makes the same matrix hold the count and the sums.
        joined = torch.cat([a.new_ones(len(a), 1), a, b], dim=1)
        self._add(joined.T @ joined)
        self.split = torch.full_like(self.split, a.shape[1])

    def compute(self) -> Tensor:
        """Compute the alignment over all samples seen since the last reset.

        Returns:
            A scalar tensor from 0 to 1, or NaN before the first update.
        """
        if self.width == 0:
            return torch.full((), torch.nan, device=self.device)
        sums, split = self._table().sum(dim=0).view(int(int(self.width) ** 0.5), -1), int(self.split)
        centred = sums[1:, 1:] - sums[1:, :1] * sums[:1, 1:] / sums[0, 0]
        return _alignment(centred[:split, :split], centred[:split, split:], centred[split:, split:])


class SaliencyStability(LayerRatioMetric):
    """The mean cosine between a model's saliency maps at x and at x + δ, from 0 to 1.

    A saliency map is |∂output / ∂input|. Both maps are taken for the output that is highest at x.

    Args:
        **kwargs: Further options of ``torchmetrics.Metric``, such as ``sync_on_compute``.

    Example:
        >>> SaliencyStability()(lambda x: x.square(), torch.tensor([[1.0, 0.0]]), torch.tensor([[1.0, 5.0]]))
        tensor(1.)
    """

    higher_is_better = True
    plot_upper_bound = 1.0

    def update(self, model: EncoderFunction, x: Tensor, delta: Tensor) -> None:
        """Add the saliency maps of a batch of inputs to the metric.

        Args:
            model: A function from a batch of inputs to outputs of shape ``(batch, classes)``.
            x: The floating-point inputs, of shape ``(batch, ...)``.
            delta: The change of each input, with the shape of ``x``.

        Raises:
            PMHError: If ``x`` is not a batch of floating-point inputs, or if the outputs have no gradient.
        """
        self._add(_saliency_update(model, x, delta))
