from typing import Any

from torch import Tensor

from pmh_lightning.metrics.base import LayerRatioMetric
from pmh_lightning.metrics.functional.jacobian import EncoderFunction, _anisotropy_update, _norm_update


class JacobianNorm(LayerRatioMetric):
    """How sensitive an encoder is to its input: the root mean square Frobenius norm of its Jacobian.

    It also works inside Lightning's inference mode, and so in ``validation_step``.

    Args:
        probes: The largest number of backward passes spent on estimating the Jacobian's norm. The result is exact if
            the encoder gives no more features than this, and an estimate from random projections otherwise.
        **kwargs: Further options of ``torchmetrics.Metric``, such as ``sync_on_compute``.

    Example:
        >>> import torch
        >>> JacobianNorm()(lambda x: x * torch.tensor([3.0, 4.0]), torch.ones(5, 2))
        tensor(5.)
    """

    def __init__(self, probes: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.probes = probes

    def update(self, encoder: EncoderFunction, x: Tensor) -> None:
        """Add the encoder's Jacobians at a batch of inputs to the metric.

        Args:
            encoder: A function from a batch of inputs to their features. It must treat each sample on its own, as a
                model in eval mode does.
            x: The floating-point inputs, of shape ``(batch, ...)``. For text, pass the embeddings.

        Raises:
            PMHError: If ``x`` is not a batch of floating-point inputs, or if the encoder does not give differentiable
                features for each sample.
        """
        self._add(_norm_update(encoder, x, self.probes))

    def compute(self) -> Tensor:
        """Compute the metric over all samples seen since the last reset.

        Returns:
            A scalar tensor, which is the root of the mean of ‖J‖²_F over the samples.
        """
        return super().compute().sqrt()


class JacobianAnisotropy(LayerRatioMetric):
    """The share of an encoder's sensitivity that lies along each sample's most sensitive direction.

    It is Σ‖J‖₂² / Σ‖J‖²_F over the samples' Jacobians J. It is 1 if each has rank one, and lower the more evenly the
    sensitivity is spread.

    Args:
        probes: The largest number of backward passes spent on estimating the Jacobian's norm. The result is exact if
            the encoder gives no more features than this, and an estimate from random projections otherwise.
        iterations: The number of power iterations that find the most sensitive direction. They are needed only if the
            encoder gives more features than ``probes``.
        **kwargs: Further options of ``torchmetrics.Metric``, such as ``sync_on_compute``.

    Example:
        >>> import torch
        >>> JacobianAnisotropy()(lambda x: x * torch.tensor([3.0, 4.0]), torch.ones(5, 2))
        tensor(0.6400)
    """

    def __init__(self, probes: int = 16, iterations: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.probes, self.iterations = probes, iterations

    def update(self, encoder: EncoderFunction, x: Tensor) -> None:
        """Add the encoder's Jacobians at a batch of inputs to the metric.

        Args:
            encoder: A function from a batch of inputs to their features. It must treat each sample on its own, as a
                model in eval mode does.
            x: The floating-point inputs, of shape ``(batch, ...)``. For text, pass the embeddings.

        Raises:
            PMHError: If ``x`` is not a batch of floating-point inputs, or if the encoder does not give differentiable
                features for each sample.
        """
        self._add(_anisotropy_update(encoder, x, self.probes, self.iterations))
