"""Each side scaled by its own statistics."""

import torch
from torch import Tensor

from pmh_lightning._portable import Rescale, SignedRoot

#: The source's variance counts as this many of the deployment's rows, so a column that barely varies is not blown up.
_PRIOR_ROWS = 2
_LEAST_SKEW = 0.5


def own_scales(source: Tensor, deployment: Tensor) -> tuple[Rescale, Rescale]:
    """What standardises the source's columns, and what standardises the deployment's."""
    of_source, rows = source.var(dim=0, correction=0), len(deployment)
    of_deployment = (rows * deployment.var(dim=0, correction=0) + _PRIOR_ROWS * of_source) / (rows + _PRIOR_ROWS)
    # No model can learn from a column that is constant in the source, so it is left out on both sides.
    varies = of_source > 1e-10
    scales = [torch.where(varies, variance.rsqrt(), 0) for variance in (of_source, of_deployment)]
    first, second = (Rescale(s, -s * x.mean(dim=0)) for s, x in zip(scales, (source, deployment), strict=True))
    return first, second


def unskewing(source: Tensor, deployment: Tensor) -> SignedRoot:
    """Shortens the long tail of each skewed column, such as a count, by a root from its other end."""
    skew = own_scales(source, source)[0](source).pow(3).mean(dim=0)
    lowest, highest = torch.cat([source, deployment]).aminmax(dim=0)
    return SignedRoot(torch.where(skew > 0, lowest, highest), (skew.abs() > _LEAST_SKEW).float())
