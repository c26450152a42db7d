"""How a nuisance's energy is shared among its directions."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor

from pmh_lightning._batches.reading import Rows
from pmh_lightning.errors import PMHError, require_choice, require_number
from pmh_lightning.estimate.rows import FeatureFunction
from pmh_lightning.estimate.signal import labelled_sample, linear_predictor
from pmh_lightning.estimate.sketch import SecondMoment
from pmh_lightning.estimate.spectrum import ROUNDING
from pmh_lightning.nuisance import Subspace

Allocation = Literal["proportional", "uniform", "cube_root"]


def allocate(
    subspace: Subspace,
    allocation: Allocation,
    *,
    predictor: Tensor | None = None,
    data: Rows = None,
    weight: float | None = None,
    features: FeatureFunction | None = None,
) -> Subspace:
    """Share a nuisance's energy among its directions in another way, and keep the directions and the total.

    The direction with eigenvalue λᵢ gets the variance μᵢ.

    Args:
        subspace: The nuisance to start from. It is left unchanged.
        allocation: The rule. ``"proportional"`` keeps μᵢ = λᵢ, ``"uniform"`` gives every direction the same variance,
            and ``"cube_root"`` sets μᵢ ∝ (vᵢ² λᵢ)^(1/3), where vᵢ is a linear predictor's component along the
            direction.
        predictor: The weights of the unpenalised linear predictor, for ``"cube_root"``. They have the shape of one
            sample, or ``(outputs, *input shape)``.
        data: Labelled samples to fit that predictor to, in place of ``predictor``.
        weight: The penalty's weight over the inputs' variance, for ``"cube_root"``. Each μᵢ is then lowered by 1 /
            weight, but not below 0, which is the best allocation at that weight and not only in the limit.
        features: A function of the inputs in ``data``, such as a ``LayerOutput``, if the nuisance was estimated from
            its results.

    Returns:
        A subspace with the same span and the same total variance.

    Raises:
        PMHError: If ``subspace`` is not a ``Subspace``, or if ``"cube_root"`` does not get exactly one of ``predictor``
            and ``data``.

    Example:
        >>> allocate(Subspace(torch.eye(2), [1.0, 7.0]), "uniform").sigma
        tensor([5., 5.])
    """
    require_choice("allocation", allocation, get_args(Allocation))
    if not isinstance(subspace, Subspace):
        raise PMHError(f"`subspace`: got {subspace!r}, but only a Subspace has directions to allocate among.")
    if allocation == "proportional":
        return subspace
    basis, eigenvalues = _eigen(subspace)
    if allocation == "uniform":
        variances = eigenvalues.mean().expand(len(basis))
    else:
        if weight is not None:
            require_number("weight", weight, positive=True)
        need = (_components(basis, predictor, data, features) * eigenvalues) ** (1 / 3)
        variances = _water_filled(need, float(eigenvalues.sum()), 1 / (weight or math.inf))
    basis = basis.unflatten(1, subspace.basis.shape[1:]).to(subspace.basis)
    return Subspace(basis, variances.sqrt(), eigengap=subspace.eigengap, evidence=subspace.evidence)


def _eigen(subspace: Subspace) -> tuple[Tensor, Tensor]:
    """Orthonormal rows are kept as they are, since directions with equal eigenvalues could come back mixed."""
    rows, variances = subspace.basis.flatten(1).cpu().double(), subspace.sigma.cpu().double().square()
    if torch.allclose(rows @ rows.T, torch.eye(len(rows), dtype=rows.dtype), atol=1e-4):
        return rows, variances
    top = SecondMoment.of(rows * variances.sqrt()[:, None]).leading(len(rows))
    kept = top.weights > ROUNDING * top.weights[:1]
    return top.rows[kept].double(), top.weights[kept]


def _components(basis: Tensor, predictor: Tensor | None, data: Rows, features: FeatureFunction | None) -> Tensor:
    """vᵢ², summed over the predictor's outputs."""
    if (predictor is None) == (data is None):
        raise PMHError(
            "`allocation='cube_root'` needs a predictor. Pass either its weights as `predictor`, or labelled samples "
            "as `data`."
        )
    weights = (
        linear_predictor(*labelled_sample("data", data, features)) if predictor is None else torch.as_tensor(predictor)
    )
    if weights.numel() % basis.shape[1]:
        raise PMHError(
            f"`predictor`: its shape is {tuple(weights.shape)}, but a sample has {basis.shape[1]} numbers. Give one "
            "weight for each."
        )
    squares = (weights.detach().cpu().double().reshape(-1, basis.shape[1]) @ basis.T).square().sum(dim=0)
    if not (squares.isfinite().all() and squares.any()):
        raise PMHError("`predictor`: it has no finite component along the nuisance. Use `allocation='proportional'`.")
    return squares


def _water_filled(need: Tensor, trace: float, ground: float) -> Tensor:
    """max(level · need − ground, 0), at the level where the sum is ``trace``."""
    ordered = need.sort(descending=True).values
    levels = (trace + ground * torch.arange(1, len(need) + 1)) / ordered.cumsum(dim=0)
    return (levels.min() * need - ground).clamp_min(0)
