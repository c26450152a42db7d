from typing import Any

from torch import Tensor

from pmh_lightning.metrics.base import LayerRatioMetric
from pmh_lightning.metrics.functional import ratios
from pmh_lightning.metrics.functional.jacobian import EncoderFunction
from pmh_lightning.metrics.functional.movement import Layers


class PathLengthRatio(LayerRatioMetric):
    """The mean of (the length of φ's path / ‖δ‖)², as the input goes straight from x to x + δ. 1 for an isometry.

    Args:
        segments: Of each path. An update runs the encoder once more than this.

    >>> import torch
    >>> PathLengthRatio()(lambda x: 2 * x, torch.zeros(3, 2), torch.ones(3, 2))
    tensor(4.)
    """

    def __init__(self, segments: int = 8, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.segments = segments

    def update(self, encoder: EncoderFunction, x: Tensor, delta: Tensor) -> None:
        self._add(ratios._path_length_update(encoder, x, delta, self.segments))


class NuisanceToSignal(LayerRatioMetric):
    """D_N / D_S: Σ‖Δφ‖² under the nuisance over Σ‖Δφ‖² under a change of equal energy along the signal.

    >>> import torch
    >>> NuisanceToSignal()(torch.zeros(1, 1), torch.ones(1, 1), torch.full((1, 1), 2.0))
    tensor(0.2500)
    """

    def update(self, clean: Layers, perturbed: Layers, along_signal: Layers) -> None:
        self._add(ratios._nuisance_to_signal_update(clean, perturbed, along_signal))


class BlindSpotRatio(LayerRatioMetric):
    """The mean cosine distance within pairs that mean the same, over that within pairs that only look alike.

    At 0 the encoder ignores form, and at 1 it cannot tell form from meaning.

    >>> import torch
    >>> x, y = torch.eye(2)
    >>> BlindSpotRatio()(torch.stack([x, x]), torch.stack([y, -x]), torch.tensor([True, False]))
    tensor(0.5000)
    """

    def update(self, first: Tensor, second: Tensor, same_meaning: Tensor) -> None:
        self._add(ratios._blind_spot_update(first, second, same_meaning))

    def compute(self) -> Tensor:
        return ratios._blind_spot_compute(self._sums())
