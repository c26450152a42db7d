"""The penalty as plain functions, for any training loop."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F

from pmh_lightning._core.forward_mode import forward_mode, with_tangent

__all__ = ["capped", "cosine_ramp", "drift_penalty", "jacobian_penalty"]

#: A row of features that is shorter than this share of the batch's typical row is not normalised to unit length. Its
#: direction means little, and the gradient of that direction grows without bound as the row goes to zero.
_SHORTEST = 0.05
#: Nor is a row that is shorter than this share of its own change. That holds ‖Jδ‖² to 4, like a difference.
_SHORTEST_FOR_ITS_CHANGE = 0.5


def as_rows(features: Tensor, normalize: bool = False) -> Tensor:
    """``(rows, ...)`` as ``(rows, d)`` in at least single precision: squared differences underflow in half."""
    rows = features.flatten(1) if features.ndim > 1 else features.unsqueeze(-1)
    rows = rows if rows.dtype in (torch.float32, torch.float64) or rows.is_complex() else rows.float()
    return F.normalize(rows, dim=1) if normalize else rows


def drift_penalty(clean: Tensor, perturbed: Tensor, *, normalize: bool = True) -> Tensor:
    """The mean over rows of ‖φ(x+δ) − φ(x)‖², for features of shape ``(rows, ...)``.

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
    """The mean over rows of Tr(JᵀJΣ), for Σ = Σₖ dₖdₖᵀ and ``directions`` of shape ``(count, *row shape)``.

    It takes one Jacobian-vector product for each direction.

    >>> jacobian_penalty(lambda x: 3 * x, torch.ones(5, 2), torch.eye(2), normalize=False)
    tensor(18.)
    """
    with forward_mode():
        return torch.stack([tangent_energy(encoder(with_tangent(x, d)), normalize) for d in directions]).sum()


def tangent_energy(features: Tensor, normalize: bool) -> Tensor:
    """The mean over rows of ‖Jd‖², for features that were computed from ``with_tangent(x, d)``."""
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
    """The squared length below which a row is not normalised, from the squared lengths of all rows."""
    return (_SHORTEST**2 * squares.detach().mean()).clamp_min(1e-24)


def capped(penalty: Tensor, task_loss: Tensor, cap: float) -> Tensor:
    """Scale ``penalty`` down to ``cap * |task_loss|`` where it is larger.

    The factor is a constant to autograd. ``torch.minimum`` would give the penalty no gradient whenever the cap binds.

    >>> capped(torch.tensor(8.0), torch.tensor(2.0), cap=0.5)
    tensor(1.)
    """
    size, limit = penalty.detach(), cap * task_loss.detach().abs()
    return penalty * torch.where(size > limit, limit / size, 1.0)


def cosine_ramp(step: int, warmup: int, ramp: int) -> float:
    """0 for ``warmup`` steps, then half a cosine up to 1 over ``ramp`` steps.

    >>> [round(cosine_ramp(step, warmup=1, ramp=2), 2) for step in range(5)]
    [0.0, 0.0, 0.5, 1.0, 1.0]
    """
    if step >= warmup + ramp:
        return 1.0
    if step <= warmup:
        return 0.0
    return (1 - math.cos(math.pi * (step - warmup) / ramp)) / 2
