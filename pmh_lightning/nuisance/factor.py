"""A nuisance's covariance as Σ = LᵀL, where it has such a form."""

import torch
from torch import Tensor

from pmh_lightning.nuisance.base import Nuisance


def factor(nuisance: Nuisance, x: Tensor) -> Tensor | None:
    """L as ``(directions, *sample shape)`` for batches like ``x``, without any clamping; or None."""
    return nuisance._covariance_factor(x)


def orthonormal(directions: Tensor) -> Tensor:
    """An orthonormal basis of the rows' span."""
    _, lengths, basis = torch.linalg.svd(directions.flatten(1).cpu().double(), full_matrices=False)
    return basis[lengths > 1e-5 * lengths[0]].unflatten(1, directions.shape[1:]).to(directions)
