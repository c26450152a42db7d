"""The size and the shape of an encoder's Jacobian J, which is taken for each sample on its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F

from pmh_lightning._forward_mode import forward_mode, with_tangent
from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.penalty import as_rows
from pmh_lightning.randomness import generator_for

EncoderFunction = Callable[[Tensor], Tensor]


def jacobian_norm(encoder: EncoderFunction, x: Tensor, probes: int = 16) -> Tensor:
    """Compute how sensitive an encoder is to its input, as the root mean square Frobenius norm of its Jacobian.

    Args:
        encoder: A function from a batch of inputs to their features. It must treat each sample on its own, as a model
            in eval mode does.
        x: The floating-point inputs, of shape ``(batch, ...)``. For text, pass the embeddings.
        probes: The largest number of backward passes spent on estimating the Jacobian's norm. The result is exact if
            the encoder gives no more features than this, and an estimate from random projections otherwise.

    Returns:
        A scalar tensor, which is the root of the mean of ‖J‖²_F over the samples.

    Raises:
        PMHError: If ``x`` is not a batch of floating-point inputs, or if the encoder does not give differentiable
            features for each sample.

    Example:
        >>> jacobian_norm(lambda x: x * torch.tensor([3.0, 4.0]), torch.ones(5, 2))
        tensor(5.)
    """
    total, rows = _norm_update(encoder, x, probes)[0]
    return (total / rows).sqrt()


def jacobian_anisotropy(encoder: EncoderFunction, x: Tensor, probes: int = 16, iterations: int = 10) -> Tensor:
    """Compute the share of an encoder's sensitivity that lies along each sample's most sensitive direction.

    Args:
        encoder: A function from a batch of inputs to their features. It must treat each sample on its own, as a model
            in eval mode does.
        x: The floating-point inputs, of shape ``(batch, ...)``. For text, pass the embeddings.
        probes: The largest number of backward passes spent on estimating the Jacobian's norm. The result is exact if
            the encoder gives no more features than this, and an estimate from random projections otherwise.
        iterations: The number of power iterations that find the most sensitive direction. They are needed only if the
            encoder gives more features than ``probes``.

    Returns:
        The scalar tensor Σ‖J‖₂² / Σ‖J‖²_F. It is 1 if every Jacobian J has rank one, and lower the more evenly the
        sensitivity is spread.

    Raises:
        PMHError: If ``x`` is not a batch of floating-point inputs, or if the encoder does not give differentiable
            features for each sample.

    Example:
        >>> jacobian_anisotropy(lambda x: x * torch.tensor([3.0, 4.0]), torch.ones(5, 2))
        tensor(0.6400)
    """
    worst, total = _anisotropy_update(encoder, x, probes, iterations)[0]
    return worst / total


def _norm_update(encoder: EncoderFunction, x: Tensor, probes: int) -> Tensor:
    """``(1, 2)``: Σ‖J‖²_F and the number of samples."""
    with _Linearised(encoder, x).ready() as jacobian:
        total = sum(rows.square().sum() for rows in jacobian.sketch(probes))
    return torch.stack([torch.as_tensor(total), x.new_full((), len(x), dtype=jacobian.features.dtype)])[None]


def _anisotropy_update(encoder: EncoderFunction, x: Tensor, probes: int, iterations: int) -> Tensor:
    """``(1, 2)``: Σ‖J‖₂² and Σ‖J‖²_F."""
    with _Linearised(encoder, x).ready() as jacobian:
        sketch = torch.stack(list(jacobian.sketch(probes)), dim=1)
        with torch.autocast(x.device.type, enabled=False):
            values, vectors = torch.linalg.eigh((sketch @ sketch.mT).nan_to_num())
            worst, direction = values[:, -1], (vectors[:, None, :, -1] @ sketch)[:, 0]
        if jacobian.features.shape[1] > probes:  # power iteration, from the sketch's worst direction
            for _ in range(iterations):
                direction = jacobian.pulled_back(F.normalize(jacobian.pushed_forward(F.normalize(direction))))
                worst = direction.square().sum(dim=1)
    return torch.stack([worst.sum(), sketch.square().sum()])[None]


class _Linearised:
    def __init__(self, encoder: EncoderFunction, x: Tensor) -> None:
        if not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim < 2:
            raise PMHError(
                "`x`: a Jacobian needs floating-point inputs of shape (batch, ...). For text, give the embeddings."
            )
        self._encoder, self._x = encoder, x

    @contextmanager
    def ready(self) -> Iterator["_Linearised"]:
        """Run the encoder with gradients, even inside the inference mode that Lightning evaluates in."""
        with torch.inference_mode(False), torch.enable_grad():
            self._x = self._x.detach().clone().requires_grad_()
            self.features = as_rows(self._encoder(self._x.clone()))
            if not self.features.requires_grad or len(self.features) != len(self._x):
                raise PMHError(
                    "`encoder`: it must return features for each sample, and they must have a gradient with respect "
                    "to `x`."
                )
            yield self

    def pulled_back(self, covectors: Tensor) -> Tensor:
        """vᵀJ for each sample's v."""
        return as_rows(torch.autograd.grad(self.features, self._x, covectors, retain_graph=True)[0])

    def pushed_forward(self, vectors: Tensor) -> Tensor:
        """Ju for each sample's u."""
        with torch.no_grad(), forward_mode():
            moved = self._encoder(with_tangent(self._x.detach(), vectors.view(self._x.shape)))
            return as_rows(forward_ad.unpack_dual(moved).tangent)

    def sketch(self, probes: int) -> Iterator[Tensor]:
        """Rows of SJ, where E[SᵀS] = I: J itself if it is short, and else with random signs for S."""
        require_number("probes", probes, positive=True)
        features = self.features
        if features.shape[1] <= probes:
            for unit in torch.eye(features.shape[1], dtype=features.dtype, device=features.device):
                yield self.pulled_back(unit.expand_as(features))
            return
        # Seeded by the sample itself, so that the value does not depend on how samples are dealt into batches and
        # ranks.
        rows = self._x.detach().flatten(1).float().cpu().numpy()
        generators = [generator_for("cpu", row.tobytes().hex()) for row in rows]
        for _ in range(probes):
            signs = torch.stack([torch.randint(2, features.shape[1:], generator=g) for g in generators]) * 2 - 1
            yield self.pulled_back(signs.to(features)) / probes**0.5
