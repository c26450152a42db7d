from typing import Any

from torch import Tensor

from pmh_lightning.metrics.base import LayerRatioMetric
from pmh_lightning.metrics.functional import ratios
from pmh_lightning.metrics.functional.jacobian import EncoderFunction
from pmh_lightning.metrics.functional.movement import Layers


class PathLengthRatio(LayerRatioMetric):
    """How far the features travel as the input goes straight from x to x + δ, relative to the input.

    It is the mean of (the length of the features' path / ‖δ‖)², which is 1 for an encoder that keeps distances.

    Args:
        segments: The number of straight pieces that each path is measured in. The encoder runs ``segments + 1`` times.
        **kwargs: Further options of ``torchmetrics.Metric``, such as ``sync_on_compute``.

    Example:
        >>> import torch
        >>> PathLengthRatio()(lambda x: 2 * x, torch.zeros(3, 2), torch.ones(3, 2))
        tensor(4.)
    """

    def __init__(self, segments: int = 8, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.segments = segments

    def update(self, encoder: EncoderFunction, x: Tensor, delta: Tensor) -> None:
        """Add the paths of a batch of inputs to the metric.

        Args:
            encoder: A function from a batch of inputs to their features.
            x: The inputs, of shape ``(batch, ...)``.
            delta: The change of each input, with the shape of ``x``. Samples whose change is zero are left out.

        Raises:
            PMHError: If ``delta`` and ``x`` differ in shape.
        """
        self._add(ratios._path_length_update(encoder, x, delta, self.segments))


class NuisanceToSignal(LayerRatioMetric):
    """How far the features move under a nuisance, relative to a change that carries the label.

    It is the sum of squared feature changes under the nuisance, over that sum under a change of equal energy along the
    signal. Below 1, the encoder responds more to the signal.

    Args:
        **kwargs: Further options of ``torchmetrics.Metric``, such as ``sync_on_compute``.

    Example:
        >>> import torch
        >>> NuisanceToSignal()(torch.zeros(1, 1), torch.ones(1, 1), torch.full((1, 1), 2.0))
        tensor(0.2500)
    """

    def update(self, clean: Layers, perturbed: Layers, along_signal: Layers) -> None:
        """Add a batch of features to the metric.

        Args:
            clean: The features of the clean inputs, of shape ``(batch, ...)``, or a list with one such tensor for each
                layer.
            perturbed: The features of the same inputs after the perturbation, with the shapes of ``clean``.
            along_signal: The features after a change of equal energy along the directions that carry the label, with
                the shapes of ``clean``.

        Raises:
            PMHError: If the shapes of the features differ.
        """
        self._add(ratios._nuisance_to_signal_update(clean, perturbed, along_signal))


class BlindSpotRatio(LayerRatioMetric):
    """The mean cosine distance within pairs that mean the same, over that within pairs that only look alike.

    At 0 the encoder ignores form, and at 1 it cannot tell form from meaning.

    Args:
        **kwargs: Further options of ``torchmetrics.Metric``, such as ``sync_on_compute``.

    Example:
        >>> import torch
        >>> x, y = torch.eye(2)
        >>> BlindSpotRatio()(torch.stack([x, x]), torch.stack([y, -x]), torch.tensor([True, False]))
        tensor(0.5000)
    """

    def update(self, first: Tensor, second: Tensor, same_meaning: Tensor) -> None:
        """Add a batch of pairs to the metric.

        Args:
            first: The features of the first input of each pair, of shape ``(batch, ...)``.
            second: The features of the second input of each pair, with the shape of ``first``.
            same_meaning: Booleans of shape ``(batch,)``. True marks a pair that means the same, and False one that only
                looks alike.

        Raises:
            PMHError: If ``first`` and ``second`` differ in shape, or if ``same_meaning`` does not have one entry for
                each pair.
        """
        self._add(ratios._blind_spot_update(first, second, same_meaning))

    def compute(self) -> Tensor:
        """Compute the ratio over all pairs seen since the last reset.

        Returns:
            A scalar tensor. It is NaN unless both kinds of pair were seen.
        """
        return ratios._blind_spot_compute(self._sums())
