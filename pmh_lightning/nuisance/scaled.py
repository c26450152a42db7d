from torch import Generator, Tensor

from pmh_lightning.nuisance.base import Nuisance, Wrapper, map_innermost
from pmh_lightning.nuisance.isotropic import Isotropic
from pmh_lightning.nuisance.subspace import Subspace


def scaled(nuisance: Nuisance, factor: float) -> Nuisance:
    """The same draws, ``factor`` times as large before any clamping. Gaussian parts keep their kind."""

    def change(part: Nuisance) -> Nuisance:
        if type(part) is Isotropic:
            return Isotropic(factor * part.sigma)
        if type(part) is Subspace:
            return Subspace(part.basis, factor * part.sigma, eigengap=part.eigengap, evidence=part.evidence)
        return _Scaled(part, factor)

    return map_innermost(nuisance, change)


class _Scaled(Wrapper):
    def __init__(self, nuisance: Nuisance, factor: float) -> None:
        super().__init__(nuisance)
        self._factor = factor

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        return self._factor * self.nuisance.sample(x, generator)

    def check(self, x: Tensor) -> None:
        self.nuisance.check(x)

    def _like(self, nuisance: Nuisance) -> "_Scaled":
        return _Scaled(nuisance, self._factor)

    def __repr__(self) -> str:
        return f"{self._factor:g} × {self.nuisance!r}"
