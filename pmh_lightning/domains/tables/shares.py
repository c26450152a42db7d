"""What the deployment's mean and a model's answers say of its class shares, without labels.

Each function takes the source's standardised rows ``x`` with their classes ``y``, and the deployment's rows ``there``.
"""

import torch
from scipy import optimize, stats
from torch import Tensor

from pmh_lightning.estimate.shares import likeliest_shares

#: How often a deployment that is like the source is taken to differ.
_FALSE_ALARMS = 1e-4
#: The tails of real columns are heavier than a Gaussian's, so chance is taken to reach this much further.
_ALLOWANCE = 1.1
#: In standard deviations. One wild row must not pass for a shift.
FARTHEST = 4
_MOST_ROWS = 1000


def shares_of(y: Tensor, classes: int) -> Tensor:
    """No class has none."""
    return (y.bincount(minlength=classes) + 0.5) / (len(y) + 0.5 * classes)


def row_weights(y: Tensor, shares: Tensor) -> Tensor:
    """Those that give the rows these class shares. They sum to 1."""
    weights = shares[y] / y.bincount()[y]
    return weights / weights.sum()


def nearest_mixture(x: Tensor, y: Tensor, there: Tensor, classes: int) -> tuple[Tensor, bool]:
    """The shares whose mixture of class means is nearest to the deployment's, and whether chance explains the rest.

    Each column counts by its spread within the classes. Columns that vary together widen the range of chance.
    """
    x, there = x.clamp(-FARTHEST, FARTHEST), there.clamp(-FARTHEST, FARTHEST)
    means = class_means(x, y, classes)
    scale = ((x - means[y]).var(dim=0) + 0.02 * x.var(dim=0) + 1e-12).rsqrt()
    x, means, target = x * scale, means * scale, there.mean(dim=0) * scale
    is_seen = y.bincount(minlength=classes) > 0
    shares = torch.zeros(classes).masked_scatter(is_seen, _simplex_fit(means[is_seen], target))
    distance = float((target - shares @ means).square().sum())

    # The covariance of that difference is the sum of these rows' outer products: the luck of both samples.
    weights = row_weights(y, (shares + shares_of(y, classes)) / 2)
    noise = ((x - means[y]) * (weights / len(there) + weights.square()).sqrt()[:, None]).double()
    noise = noise[:_MOST_ROWS] * (noise.square().sum() / noise[:_MOST_ROWS].square().sum().clamp_min(1e-30)).sqrt()
    expected, variance = float(noise.square().sum()), 2 * float((noise @ noise.T).square().sum())
    if variance == 0:
        return shares, distance < 1e-6
    reach = stats.gamma.isf(_FALSE_ALARMS, expected**2 / variance, scale=variance / expected)
    return shares, distance <= _ALLOWANCE * reach


def shares_along_the_line(x: Tensor, y: Tensor, there: Tensor) -> Tensor | None:
    """For two classes, those that explain the deployment's move along the line between their means, if any could."""
    first, second = class_means(x, y, 2)
    place = (there.mean(dim=0) - first) @ (second - first) / (second - first).square().sum()
    return torch.stack([1 - place, place]).clamp(0, 1) if abs(place - 0.5) < 1 else None


def shares_by_likelihood(logits: Tensor, prior: Tensor) -> Tensor | None:
    """The likeliest shares, or None if the ``prior`` explains the rows about as well."""
    ratios, shares = logits.double().softmax(dim=1) / prior, likeliest_shares(logits, prior)
    evidence = 2 * float((ratios @ shares).log().sum())
    return shares.float() if evidence > stats.chi2.isf(100 * _FALSE_ALARMS, len(prior) - 1) else None


def class_means(x: Tensor, y: Tensor, classes: int) -> Tensor:
    return x.new_zeros(classes, x.shape[1]).index_add(0, y, x) / y.bincount(minlength=classes).clamp_min(1)[:, None]


def _simplex_fit(points: Tensor, target: Tensor) -> Tensor:
    """The weights, which sum to 1, of the mixture of ``points`` that is nearest to ``target``."""
    centred = (points - target).double()
    system = torch.cat([centred.T / centred.abs().max().clamp_min(1e-30), torch.ones(1, len(points))])
    wanted = torch.cat([torch.zeros(points.shape[1]), torch.ones(1)])
    weights = torch.from_numpy(optimize.nnls(system.numpy(), wanted.numpy(), maxiter=100 * len(points))[0])
    return (weights / weights.sum()).float()
