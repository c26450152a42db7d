from torch import Generator, Tensor

from pmh_lightning.nuisance.base import Nuisance
from pmh_lightning.nuisance.pixels import InPixels
from pmh_lightning.nuisance.placed import map_placements


def scaled(nuisance: Nuisance, factor: float) -> Nuisance:
    """The same draws, ``factor`` times as large before any clamping."""
    if isinstance(nuisance, InPixels):
        return nuisance.like(scaled(nuisance.nuisance, factor))
    return map_placements(nuisance, lambda place: _Scaled(place.nuisance, factor))


class _Scaled(Nuisance):
    def __init__(self, nuisance: Nuisance, factor: float) -> None:
        self._nuisance, self._factor = nuisance, factor

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        return self._factor * self._nuisance.sample(x, generator)
