from collections.abc import Sequence

from torch import Generator, Tensor

from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance.base import Nuisance, require_nuisance


class Sum(Nuisance):
    """δ is the sum of one independent draw from each part, so their covariances add. ``a + b`` makes one.

    Args:
        parts: The nuisances.

    >>> from pmh_lightning.nuisance import Isotropic
    >>> Isotropic(0.1) + Isotropic(0.2)
    Isotropic(sigma=0.1) + Isotropic(sigma=0.2)
    """

    def __init__(self, parts: Sequence[Nuisance]) -> None:
        if not isinstance(parts, Sequence) or not parts:
            raise PMHError("parts: give a list of one nuisance or more.")
        self.parts: list[Nuisance] = []
        for part in parts:
            require_nuisance("parts", part)
            self.parts += part.parts if isinstance(part, Sum) else [part]

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        first, *others = (part.sample(x, generator) for part in self.parts)
        return sum(others, first)

    def check(self, x: Tensor) -> None:
        for part in self.parts:
            part.check(x)

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))
