"""What the shape of the deployment's cloud of rows says of its class shares, whatever its columns' offsets and scales.

Two clusters of equal size stay so under any offset, and do not look like one large and one small. A real shift bends
the shapes too, so other shares are accepted only if they explain more than they leave unexplained.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from pmh_lightning.domains.tables.shares import FARTHEST, class_means, row_weights, shares_of

_MOST_CLASSES = 30
_STEPS = 30


class ShapeTest(ABC):
    """It takes the source's standardised rows ``x`` with their classes ``y``, and the deployment's rows ``there``."""

    def __init__(self, x: Tensor, y: Tensor, there: Tensor, classes: int) -> None:
        self._prior, self._there = shares_of(y, classes), there
        self._means, self._squares = class_means(x, y, classes), class_means(x.square(), y, classes)

    @abstractmethod
    def clearly_better_shares(self, nearest: Tensor) -> Tensor | None:
        """None unless some fit far better than the source's own. ``nearest`` are those that best explain the mean."""

    @abstractmethod
    def speaks_for_a_shift(self, nearest: Tensor) -> bool:
        """Whether a shift explains the rows far better than these shares alone, though they explain the mean."""

    @abstractmethod
    def _gap(self, shares: Tensor, is_shifted: bool = True) -> Tensor:
        """How badly the source fits the deployment under these shares."""

    def prefers(self, shares: Tensor, others: Tensor) -> bool:
        return bool(self._gap(shares) < self._gap(others))

    def _starts(self, nearest: Tensor) -> list[Tensor]:
        return [self._prior, nearest.lerp(self._prior, 0.2)]

    def _best_shares(self, nearest: Tensor) -> Tensor:
        return min(map(self._descend, self._starts(nearest)), key=lambda shares: float(self._gap(shares)))

    @torch.enable_grad()
    def _descend(self, start: Tensor) -> Tensor:
        logits = start.log().requires_grad_()
        optimizer = torch.optim.Adam([logits], lr=0.3, betas=(0.7, 0.99))
        for _ in range(_STEPS):
            optimizer.zero_grad()
            self._gap(logits.softmax(dim=0)).backward()
            optimizer.step()
        return logits.detach().softmax(dim=0)

    def _moments(self, shares: Tensor) -> tuple[Tensor, Tensor]:
        """Each column's mean and variance in the source, under these shares."""
        mean = shares @ self._means
        return mean, (shares @ self._squares - mean.square()).clamp_min(0)


class Discrepancy(ShapeTest):
    """The maximum mean discrepancy between the two sides. It assumes no form, and sees only well parted classes."""

    _ROWS = 240
    #: The kernel's squared widths, where two unrelated rows lie 2 apart.
    _WIDTHS = (0.25, 1.0)
    _LONE_CLASS = 0.8

    def __init__(self, x: Tensor, y: Tensor, there: Tensor, classes: int) -> None:
        super().__init__(x, y, there, classes)
        rows = torch.cat([(y == label).nonzero()[: self._ROWS // classes, 0] for label in range(classes)])
        self._source, self._x, self._y = (x, y), x[rows], y[rows]
        # A row is not compared with itself, and the others of its class make up for that.
        is_alike = self._y[:, None] == self._y
        alike = is_alike.sum(dim=1, keepdim=True)
        self._pair_weights = torch.where(is_alike, alike / (alike - 1).clamp_min(1), 1.0).fill_diagonal_(0)
        self._shifted = self._standardised(there[: self._ROWS], there.mean(dim=0), there.var(dim=0))
        self._chance = max(0.1, 8 / len(self._shifted))

    def clearly_better_shares(self, nearest: Tensor) -> Tensor | None:
        gap = float(self._gap(self._prior))
        if gap <= self._chance:  # as for most wide tables, on which the search is slow
            return None
        best = self._best_shares(nearest)
        # Classes that the shift has blurred into one cloud look like a single class, too.
        if len(best) > 2 and best.max() > self._LONE_CLASS:
            return None
        blurred = min(float(self._blurred(kept)._gap(self._prior)) for kept in (0.6, 0.3, 0.0))
        return best if self._explains(best, gap) and self._gap(best) < 0.75 * blurred else None

    def speaks_for_a_shift(self, nearest: Tensor) -> bool:
        gap = float(self._gap(nearest, is_shifted=False))
        return gap > self._chance and self._explains(self._descend(self._prior), gap)

    def _blurred(self, kept: float) -> "Discrepancy":
        """With this share of the distances between the source's classes."""
        x, y = self._source
        return Discrepancy(x - (1 - kept) * self._means[y], y, self._there, len(self._prior))

    def _explains(self, shares: Tensor, other_gap: float) -> bool:
        gap = max(float(self._gap(shares)), 0)  # a class of few rows can seem to fit better than perfectly
        return other_gap - gap > max(self._chance, gap)

    def _gap(self, shares: Tensor, is_shifted: bool = True) -> Tensor:
        moments, weights = self._moments(shares), row_weights(self._y, shares)
        x = self._standardised(self._x, *moments)
        there = self._shifted if is_shifted else self._standardised(self._there[: self._ROWS], *moments)
        within = self._similarities(there, there).fill_diagonal_(0).sum() / (len(there) * (len(there) - 1))
        of_source = weights @ (self._similarities(x, x) * self._pair_weights) @ weights
        return (of_source - 2 * weights @ self._similarities(x, there).mean(dim=1) + within) / within

    @staticmethod
    def _standardised(x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        scale = (variance + 0.01 * variance.median() + 1e-9).rsqrt()
        return ((x - mean) * scale).clamp(-FARTHEST, FARTHEST) / x.shape[1] ** 0.5

    def _similarities(self, first: Tensor, second: Tensor) -> Tensor:
        distances = first.square().sum(dim=1)[:, None] + second.square().sum(dim=1) - 2 * first @ second.T
        return torch.stack([(-distances / width).exp() for width in self._WIDTHS]).sum(dim=0)


class GaussianLikelihood(ShapeTest):
    """The likelihood of Gaussian classes with one covariance. It sees a rare class too, but needs many rows a column.

    A noisier instrument blurs the classes into what looks like a single one, so each fit may add noise to the source.
    """

    ROWS_A_COLUMN, MOST_COLUMNS = 5, 100
    _ROWS = 1000
    _NOISES = torch.tensor([0.0, 0.1, 0.3, 1.0, 3.0])

    def __init__(self, x: Tensor, y: Tensor, there: Tensor, classes: int) -> None:
        super().__init__(x, y, there[: self._ROWS], classes)
        self._x, self._y, within = x, y, x - self._means[y]
        variances, self._axes = torch.linalg.eigh(within.T @ within / len(x))
        self._variances = variances.clamp_min(0) + 1e-3
        # New rows lie further from the means than those that the means and the covariance were fitted to.
        distance = ((within @ self._axes).square() / self._variances).sum(dim=1).mean()
        self._usual_distance = distance * len(x) / max(len(x) - x.shape[1] - classes, 1)

    def _starts(self, nearest: Tensor) -> list[Tensor]:
        leaning = torch.eye(len(nearest)).lerp(self._prior, 0.3)
        return [*super()._starts(nearest), *leaning[nearest.argsort(descending=True)[:6]]]

    def speaks_for_a_shift(self, nearest: Tensor) -> bool:
        """One wild row would pass for a change of its column's scale, so far values are drawn in first."""
        x, there = self._x.clamp(-FARTHEST, FARTHEST), self._there.clamp(-FARTHEST, FARTHEST)
        if (there.var(dim=0) == 0).any():  # a whole column lies far out
            return True
        return GaussianLikelihood(x, self._y, there, len(nearest))._fits_better_shifted(nearest)

    def _fits_better_shifted(self, nearest: Tensor) -> bool:
        """A shift has an offset and a scale for each column, which also fit the luck of both samples."""
        luck = 1 / len(self._there) + float(row_weights(self._y, nearest).square().sum())
        best, freedom = self._best_shares(nearest), 2 * self._there.shape[1] * luck
        unshifted = self._gap(nearest.lerp(self._prior, 0.01), is_shifted=False)
        return self._explains(best, float(unshifted - self._gap(best)) - freedom)

    def clearly_better_shares(self, nearest: Tensor) -> Tensor | None:
        best = self._best_shares(nearest)
        return best if self._explains(best, float(self._gap(self._prior) - self._gap(best))) else None

    def _explains(self, shares: Tensor, gain: float) -> bool:
        """The gain must be beyond chance, and beyond what the rows lose by lying far from their classes."""
        losses, distances = self._fits(shares, is_shifted=True)
        chance = max(0.02, (2 * len(shares) + 10) / len(self._there))
        return gain > max(chance, float(distances[losses.argmin()] - self._usual_distance) / 2)

    def _gap(self, shares: Tensor, is_shifted: bool = True) -> Tensor:
        return self._fits(shares, is_shifted)[0].min()

    def _fits(self, shares: Tensor, is_shifted: bool) -> tuple[Tensor, Tensor]:
        """For each noise, the rows' mean negative log-likelihood and their mean squared distance from their classes."""
        (mean, variance), noises, there = self._moments(shares), self._NOISES[:, None], self._there
        scales = ((variance + noises + 1e-6) / there.var(dim=0)).sqrt() if is_shifted else torch.ones(len(noises), 1)
        rows = (there - there.mean(dim=0)) * scales[:, None] + mean if is_shifted else there[None]
        whitening = self._axes * (self._variances + noises).rsqrt()[:, None]
        distances = torch.cdist(rows @ whitening, self._means @ whitening).square()  # (noises, rows, classes)
        joint = shares.log() - distances / 2
        volumes = (self._variances + noises).log().sum(dim=1) / 2 - scales.log().sum(dim=1)
        return volumes - joint.logsumexp(dim=2).mean(dim=1), (joint.softmax(dim=2) * distances).sum(dim=2).mean(dim=1)


def shape_tests(x: Tensor, y: Tensor, there: Tensor, classes: int) -> list[ShapeTest]:
    """Those that the data allows, the keener first."""
    if classes > _MOST_CLASSES:
        return []
    tests: list[ShapeTest] = [Discrepancy(x, y, there, classes)]
    varies = (x.var(dim=0) > 1e-6) & (there.var(dim=0) > 1e-6)
    if 0 < varies.sum() <= min(len(x) / GaussianLikelihood.ROWS_A_COLUMN, GaussianLikelihood.MOST_COLUMNS):
        tests.insert(0, GaussianLikelihood(x[:, varies], y, there[:, varies], classes))
    return tests
