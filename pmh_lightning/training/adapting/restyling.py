"""The nuisance that is estimated from a deployment: its samples' means and spreads, given to other samples."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from pmh_lightning.nuisance import Nuisance
from pmh_lightning.nuisance.frames import channel_dim

#: The squared distance between the domains' statistics, over their variance. Other class shares alone gave up to 0.08
#: along the rows of digits, and another speaker 0.5 along the bands of a spectrogram.
_CLEAR_GAP = 0.25
_FEWEST_VALUES, _FEWEST_SAMPLES = 8, 8
#: A flat channel is not stretched by more than about the inverse of this.
_LEAST_SPREAD = 0.01


@dataclass(frozen=True)
class Styles:
    """For each sample, the mean and the standard deviation of each slice along ``dim``: ``(samples, 2, slices)``."""

    dim: int
    statistics: Tensor


class Restyling(Nuisance):
    """Gives each sample the statistics of a random deployment sample, and then adds ``further``.

    It does not own up to being a wrapper, so that a control arm turns the whole of its δ.
    """

    def __init__(self, further: Nuisance) -> None:
        self._further = further
        self.styles: Styles | None = None

    @property
    def moves_pixels(self) -> bool:
        return self._further.moves_pixels

    def check(self, x: Tensor) -> None:
        self._further.check(x)

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        styles = self.styles
        if styles is None or x.ndim <= styles.dim or x.shape[styles.dim] != styles.statistics.shape[2]:
            return self._further.sample(x, generator)
        drawn = torch.randint(len(styles.statistics), (len(x),), generator=generator, device=x.device)
        shape = [size if dim in (0, styles.dim) else 1 for dim, size in enumerate(x.shape)]
        (mean, spread), (new_mean, new_spread) = (
            [part.reshape(shape) for part in both.unbind(1)]
            for both in (statistics_along(x, styles.dim), styles.statistics[drawn])
        )
        stretch = new_spread / spread.maximum(_LEAST_SPREAD * new_spread).clamp_min(1e-12)
        delta = ((x - mean) * stretch + new_mean - x).nan_to_num().to(x.dtype)
        return delta + self._further.sample(x + delta, generator)


def statistics_along(x: Tensor, dim: int) -> Tensor:
    spread, mean = torch.std_mean(x.float(), [other for other in range(1, x.ndim) if other != dim], correction=0)
    return torch.stack([mean, spread], dim=1)


def dim_of_style(source: Tensor, deployment: Tensor) -> int | None:
    """The channels, unless the domains differ more, and clearly, along another dimension, as speakers do by band."""
    if source.ndim < 3 or source.ndim != deployment.ndim:
        return None
    channels = channel_dim(source) if source.ndim > 3 else min((1, 2), key=lambda dim: source.shape[dim])
    gaps = {
        dim: _gap(statistics_along(source, dim), statistics_along(deployment, dim))
        for dim in range(1, source.ndim)
        if source.shape[dim] == deployment.shape[dim] and source[0].numel() >= _FEWEST_VALUES * source.shape[dim]
    }
    if channels not in gaps:
        return None
    return max(gaps, key=lambda dim: max(gaps[dim], _CLEAR_GAP) + 1e-6 if dim == channels else gaps[dim])


def _gap(first: Tensor, second: Tensor) -> float:
    """Without the part that the luck of both samples explains."""
    if min(len(first), len(second)) < _FEWEST_SAMPLES:
        return 0.0
    spreads = [x.var(dim=0).sum() for x in (first, second)]
    squared = (
        (first.mean(dim=0) - second.mean(dim=0)).square().sum() - spreads[0] / len(first) - spreads[1] / len(second)
    )
    return float((squared / (spreads[0] + spreads[1])).nan_to_num(0, 0, 0))
