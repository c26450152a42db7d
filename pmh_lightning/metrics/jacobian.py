from typing import Any

from torch import Tensor

from pmh_lightning.metrics.base import LayerRatioMetric
from pmh_lightning.metrics.functional.jacobian import EncoderFunction, _anisotropy_update, _norm_update


class JacobianNorm(LayerRatioMetric):
    """The root of the mean over rows of ‖J‖²_F. It works inside Lightning's inference mode.

    Args:
        probes: Backward passes for each update. The value is exact if the encoder has no more features than this.

    >>> import torch
    >>> JacobianNorm()(lambda x: x * torch.tensor([3.0, 4.0]), torch.ones(5, 2))
    tensor(5.)
    """

    def __init__(self, probes: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.probes = probes

    def update(self, encoder: EncoderFunction, x: Tensor) -> None:
        self._add(_norm_update(encoder, x, self.probes))

    def compute(self) -> Tensor:
        return super().compute().sqrt()


class JacobianAnisotropy(LayerRatioMetric):
    """Σ‖J‖₂² / Σ‖J‖²_F: the share of the sensitivity that lies along each row's worst direction. 1 is rank one.

    Args:
        probes: As for ``JacobianNorm``.
        iterations: Of the power method, if the encoder has more features than ``probes``.

    >>> import torch
    >>> JacobianAnisotropy()(lambda x: x * torch.tensor([3.0, 4.0]), torch.ones(5, 2))
    tensor(0.6400)
    """

    def __init__(self, probes: int = 16, iterations: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.probes, self.iterations = probes, iterations

    def update(self, encoder: EncoderFunction, x: Tensor) -> None:
        self._add(_anisotropy_update(encoder, x, self.probes, self.iterations))
