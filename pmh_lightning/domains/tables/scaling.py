"""What brings the deployment's columns to the source's scale."""

import torch
from torch import Tensor

from pmh_lightning._storage.stages import Rescale
from pmh_lightning.domains.limits import FEWEST_ROWS_BEHIND_A_NUMBER
from pmh_lightning.domains.tables.stages import SignedRoot

#: The source's variance counts as this many of the deployment's rows, so a column that barely varies is not blown up.
_PRIOR_ROWS = 2
_LEAST_SKEW = 0.5


def standardising(source: Tensor) -> Rescale:
    """No model can learn from a column that is constant in the source, so it becomes 0 on both sides."""
    variance = source.var(dim=0, correction=0)
    scale = torch.where(variance > 1e-10, variance.rsqrt(), 0)
    return Rescale(scale, -scale * source.mean(dim=0))


def own_scales(source: Tensor, deployment: Tensor, weights: Tensor | None = None) -> tuple[Rescale, Rescale]:
    """What standardises the source, and what gives the deployment the mean and spread that the source then has.

    With ``weights`` on the source's rows, they are the mean and spread that it would have with other class shares.
    """
    weights = torch.full((len(source),), 1 / len(source)) if weights is None else weights / weights.sum()
    mean, rows, for_source = weights @ source, len(deployment), standardising(source)
    variance = weights @ (source - mean).square()
    own_variance = (rows * deployment.var(dim=0, correction=0) + _PRIOR_ROWS * variance) / (rows + _PRIOR_ROWS)
    scale = for_source.scale * (variance / own_variance.clamp_min(1e-30)).sqrt()
    return for_source, Rescale(scale, for_source(mean) - scale * deployment.mean(dim=0))


def unskewing(source: Tensor, deployment: Tensor) -> SignedRoot:
    """Shortens the long tail of each skewed column, such as a count, by a root from its other end."""
    skew = standardising(source)(source).pow(3).mean(dim=0)
    both = torch.cat([source, deployment])
    # The very end would be one row's value.
    lowest, highest = (both.topk(FEWEST_ROWS_BEHIND_A_NUMBER, 0, largest).values.mean(0) for largest in (False, True))
    return SignedRoot(torch.where(skew > 0, lowest, highest), (skew.abs() > _LEAST_SKEW).float())
