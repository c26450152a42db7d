"""The nuisance that is estimated from a deployment: how its samples' means and spreads differ from the source's."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from pmh_lightning._batches.pooling import pooled
from pmh_lightning._engine import substituted
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.nuisance.frames import channel_dim

#: The squared distance between the domains' statistics, over their variance. Other class shares alone gave up to 0.08
#: along the rows of digits, and another speaker 0.5 along the bands of a spectrogram.
_CLEAR_GAP = 0.25
_FEWEST_VALUES, _FEWEST_SAMPLES = 8, 8
#: This share of a slice's mean spread is added to each, so that flat samples do not decide the stretch.
_LEAST_SPREAD = 0.05


@dataclass(frozen=True)
class StyleGap:
    """For each slice along ``dim``, how much higher the deployment's mean is, and how many times wider its spread."""

    dim: int
    offset: Tensor
    stretch: Tensor

    @staticmethod
    def between(
        dim: int, source: Tensor, deployment: Tensor, weights: Tensor, targets: Tensor | None = None
    ) -> "StyleGap":
        """From both domains' ``statistics_along``. Each of the deployment's samples counts by its weight.

        As far as a statistic follows the source's ``targets``, its gap may be a true change of them, and is left out.
        """
        (our_means, our_spreads), (means, spreads) = source.unbind(1), deployment.unbind(1)
        floor, shares = _LEAST_SPREAD * torch.cat([our_spreads, spreads]).mean(dim=0), weights / weights.sum()
        ours, theirs = (torch.cat([a, (b + floor).log()], 1) for a, b in ((our_means, our_spreads), (means, spreads)))
        gap = (shares[:, None] * theirs).sum(dim=0) - ours.mean(dim=0)  # autocast would round a product of matrices
        offset, widening = (gap if targets is None else gap * _unexplained(ours, targets).to(gap)).chunk(2)
        return StyleGap(dim, offset.nan_to_num(0), widening.nan_to_num(0).exp())

    def to(self, device: torch.device) -> "StyleGap":
        return StyleGap(self.dim, self.offset.to(device), self.stretch.to(device))


class Restyling(Nuisance):
    """Moves each sample by the ``gap`` between the domains, and then adds ``further``.

    All samples move alike, so levels that carry the label, as gravity's do in a motion sensor, keep their differences.
    It does not own up to being a wrapper, so that a control arm turns the whole of its δ.
    """

    def __init__(self, further: Nuisance) -> None:
        self._further = further
        self.gap: StyleGap | None = None

    def suspended(self) -> AbstractContextManager[None]:
        """For the deployment's samples, which have its style already."""
        return substituted(vars(self), {"gap": None})

    @property
    def moves_pixels(self) -> bool:
        return self._further.moves_pixels

    def check(self, x: Tensor) -> None:
        self._further.check(x)

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        gap = self.gap
        if gap is None or x.ndim <= gap.dim or x.shape[gap.dim] != len(gap.offset):
            return self._further.sample(x, generator)
        shape = [size if dim == gap.dim else 1 for dim, size in enumerate(x.shape)]
        centred = x - x.mean([dim for dim in range(1, x.ndim) if dim != gap.dim], keepdim=True)
        delta = (centred * (gap.stretch - 1).view(shape) + gap.offset.view(shape)).nan_to_num().to(x.dtype)
        return delta + self._further.sample(x + delta, generator)


def statistics_along(x: Tensor, dim: int, tokens: Tensor | None = None) -> Tensor:
    """Each sample's mean and standard deviation by slice along ``dim``, without padding: ``(samples, 2, slices)``."""
    x = x.float()
    mean = pooled(x, [dim], tokens)
    centred = x - mean.view([size if index in (0, dim) else 1 for index, size in enumerate(x.shape)])
    return torch.stack([mean, pooled(centred.square(), [dim], tokens).sqrt()], dim=1)


def dim_of_style(source: Tensor, deployment: Tensor, *, is_hidden: bool = False) -> int | None:
    """The channels, unless inputs differ more, and clearly, along another dimension, as speakers do by band."""
    if source.ndim < 3 or source.ndim != deployment.ndim:
        return None
    if is_hidden:  # a sequence has its features last, and a feature map second
        return 2 if source.ndim == 3 else 1
    channels = channel_dim(source) if source.ndim > 3 else min((1, 2), key=lambda dim: source.shape[dim])
    gaps = {
        dim: _gap(statistics_along(source, dim), statistics_along(deployment, dim))
        for dim in range(1, source.ndim)
        if source.shape[dim] == deployment.shape[dim] and source[0].numel() >= _FEWEST_VALUES * source.shape[dim]
    }
    if channels not in gaps:
        return None
    return max(gaps, key=lambda dim: max(gaps[dim], _CLEAR_GAP) + 1e-6 if dim == channels else gaps[dim])


def _unexplained(statistics: Tensor, targets: Tensor) -> Tensor:
    """The share of each column's variance that is left by a linear fit on the targets, or on classes."""
    if targets.shape[1] == 1 and not targets.is_floating_point():
        targets = F.one_hot(targets[:, 0].unique(return_inverse=True)[1])
    y, x = (part.cpu().double().nan_to_num(0, 0, 0) for part in (targets, statistics))
    y, x = y - y.mean(dim=0), x - x.mean(dim=0)
    left = x - y @ (y.pinverse() @ x)
    return (left.square().sum(dim=0) / x.square().sum(dim=0)).nan_to_num(1).float()


def _gap(first: Tensor, second: Tensor) -> float:
    """Without the part that the luck of both samples explains."""
    if min(len(first), len(second)) < _FEWEST_SAMPLES:
        return 0.0
    spreads = [x.var(dim=0).sum() for x in (first, second)]
    squared = (
        (first.mean(dim=0) - second.mean(dim=0)).square().sum() - spreads[0] / len(first) - spreads[1] / len(second)
    )
    return float((squared / (spreads[0] + spreads[1])).nan_to_num(0, 0, 0))
