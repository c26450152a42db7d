"""The penalty as plain functions, for any training loop."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F

from pmh_lightning._forward_mode import forward_mode, with_tangent

__all__ = ["capped", "cosine_ramp", "drift_penalty", "jacobian_penalty"]

#: A sample's features are not normalised if they are shorter than this share of the batch's typical length. Their
#: direction means little, and its gradient grows without bound as the length goes to zero.
_SHORTEST = 0.05
#: Nor are they if they are shorter than this share of their own change. That holds ‖Jδ‖² to 4, like a difference.
_SHORTEST_FOR_ITS_CHANGE = 0.5


def as_rows(features: Tensor, normalize: bool = False) -> Tensor:
    """Flatten ``(batch, ...)`` to ``(batch, d)`` in single precision or more, since squares underflow in half."""
    rows = features.flatten(1) if features.ndim > 1 else features.unsqueeze(-1)
    rows = rows if rows.dtype in (torch.float32, torch.float64) or rows.is_complex() else rows.float()
    return F.normalize(rows, dim=1) if normalize else rows


def drift_penalty(clean: Tensor, perturbed: Tensor, *, normalize: bool = True) -> Tensor:
    """Compute the PMH penalty: the mean squared distance ‖φ(x+δ) − φ(x)‖² between perturbed and clean features.

    Args:
        clean: The features of the clean inputs, of shape ``(batch, ...)``.
        perturbed: The features of the perturbed inputs, with the shape of ``clean``.
        normalize: Whether each sample's features are scaled to unit length first, so that shrinking them cannot lower
            the penalty. Features that are far shorter than the batch's typical ones are not stretched all the way.

    Returns:
        A scalar tensor, through which gradients flow to both sides.

    Example:
        >>> drift_penalty(torch.tensor([[3.0, 0.0]]), torch.tensor([[0.0, 4.0]]), normalize=False)
        tensor(25.)
    """
    sides = [as_rows(clean), as_rows(perturbed)]
    if normalize:
        squares = [rows.square().sum(dim=1, keepdim=True) for rows in sides]
        least = _least_square(torch.cat(squares))
        sides = [rows * square.clamp_min(least).rsqrt() for rows, square in zip(sides, squares, strict=True)]
    return (sides[1] - sides[0]).square().sum() / len(clean)


def jacobian_penalty(
    encoder: Callable[[Tensor], Tensor], x: Tensor, directions: Tensor, *, normalize: bool = True
) -> Tensor:
    """Compute the PMH penalty for an infinitely small nuisance, from the encoder's Jacobian J.

    It is the mean over samples of Tr(JᵀJΣ), where Σ = Σₖ dₖdₖᵀ is the covariance that the directions dₖ span.

    Args:
        encoder: A function from a batch of inputs to their features. It is run once for each direction.
        x: The inputs, of shape ``(batch, ...)``.
        directions: The nuisance's directions, each scaled by its standard deviation, of shape ``(count, *input
            shape)``.
        normalize: Whether each sample's features are scaled to unit length first, so that shrinking them cannot lower
            the penalty.

    Returns:
        A scalar tensor, through which gradients flow to the encoder's parameters.

    Example:
        >>> jacobian_penalty(lambda x: 3 * x, torch.ones(5, 2), torch.eye(2), normalize=False)
        tensor(18.)
    """
    with forward_mode():
        return torch.stack([tangent_energy(encoder(with_tangent(x, d)), normalize) for d in directions]).sum()


def tangent_energy(features: Tensor, normalize: bool) -> Tensor:
    """The mean over samples of ‖Jd‖², for features that were computed from ``with_tangent(x, d)``."""
    rows, tangent = forward_ad.unpack_dual(as_rows(features))
    if tangent is None:
        return 0 * rows.sum()
    if normalize:
        square = rows.square().sum(dim=1, keepdim=True)
        change = tangent.detach().square().sum(dim=1, keepdim=True)
        square = square.clamp_min(_least_square(square)).clamp_min(_SHORTEST_FOR_ITS_CHANGE**2 * change)
        tangent = (tangent - rows * ((rows * tangent).sum(dim=1, keepdim=True) / square)) * square.rsqrt()
    return tangent.square().sum() / len(features)


def _least_square(squares: Tensor) -> Tensor:
    """The squared length below which a sample is not normalised, from the squared lengths of all samples."""
    return (_SHORTEST**2 * squares.detach().mean()).clamp_min(1e-24)


def capped(penalty: Tensor, task_loss: Tensor, cap: float) -> Tensor:
    """Scale a penalty down to at most ``cap * |task_loss|``, and keep the direction of its gradient.

    Autograd treats the factor as a constant. ``torch.minimum`` would leave the penalty without a gradient whenever it
    is over the limit.

    Args:
        penalty: The weighted penalty, as a scalar tensor.
        task_loss: The task's loss, as a scalar tensor. No gradient flows to it.
        cap: The largest size of the penalty, as a multiple of the task's loss.

    Returns:
        The penalty, scaled down if it was over the limit.

    Example:
        >>> capped(torch.tensor(8.0), torch.tensor(2.0), cap=0.5)
        tensor(1.)
    """
    size, limit = penalty.detach(), cap * task_loss.detach().abs()
    return penalty * torch.where(size > limit, limit / size, 1.0)


def cosine_ramp(step: int, warmup: int, ramp: int) -> float:
    """Compute the share of the penalty's weight that applies at a training step.

    Args:
        step: The training step, counted from 0.
        warmup: The number of steps for which the share stays at 0.
        ramp: The number of steps over which it then rises to 1, along half a cosine.

    Returns:
        A number from 0 to 1.

    Example:
        >>> [round(cosine_ramp(step, warmup=1, ramp=2), 2) for step in range(5)]
        [0.0, 0.0, 0.5, 1.0, 1.0]
    """
    if step >= warmup + ramp:
        return 1.0
    if step <= warmup:
        return 0.0
    return (1 - math.cos(math.pi * (step - warmup) / ramp)) / 2
