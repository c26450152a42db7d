"""What every nuisance is, and the protocol by which sums and wrappers give up their parts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Generator, Tensor

from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import files


class Nuisance(files.Storable, ABC):
    """A distribution of label-preserving changes δ. Subclass it and write ``sample`` for one of your own."""

    #: Whether δ is normal with a mean of zero, so that the energies of several such draws add up.
    _is_centred_gaussian: ClassVar[bool] = False

    @abstractmethod
    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        """One δ for each row of the batch ``x``, with its shape, dtype and device. ``x`` is left as it is."""

    def check(self, x: Tensor) -> None:
        """Raise if this nuisance does not suit batches like ``x``. Called once, so it may be slow."""

    def __add__(self, other: "Nuisance") -> "Nuisance":
        return Sum([self, other])

    def __getstate__(self) -> dict[str, Any]:
        """Copies that were kept on a device stay behind, since the process that unpickles may not have that device."""
        return {name: {} if name == "_on_device" else value for name, value in vars(self).items()}

    def save(self, path: str | Path) -> None:
        """Write a versioned safetensors file."""
        files.save(self, Path(path).expanduser())

    @staticmethod
    def load(path: str | Path) -> "Nuisance":
        """Read a file that ``save`` wrote."""
        return files.load(Path(path).expanduser())

    def _inner_nuisances(self) -> Sequence["Nuisance"]:
        """The nuisances that this one sums or wraps."""
        return ()

    def _around(self, inner: Sequence["Nuisance"]) -> "Nuisance":
        """The same sum or wrapper, with ``inner`` in place of its own inner nuisances."""
        return self

    def _placements(self) -> list["Placement"]:
        """This nuisance, split by the tensors that it acts on."""
        return [Placement(self)]

    def _covariance_factor(self, x: Tensor) -> Tensor | None:
        """L in Σ = LᵀL, as ``(directions, *row shape)`` for batches like ``x``, if the covariance has such a form."""
        return None


class Wrapper(Nuisance):
    """A nuisance that says in which units, or where, one other nuisance acts."""

    def __init__(self, nuisance: Nuisance) -> None:
        require_nuisance("nuisance", nuisance)
        self.nuisance = nuisance

    @abstractmethod
    def _like(self, nuisance: Nuisance) -> "Wrapper":
        """The same wrapper around another nuisance."""

    def _inner_nuisances(self) -> Sequence[Nuisance]:
        return (self.nuisance,)

    def _around(self, inner: Sequence[Nuisance]) -> Nuisance:
        return self._like(*inner)


class Sum(Nuisance):
    """δ is the sum of one independent draw from each part, so their covariances add. ``a + b`` makes one.

    Args:
        parts: The nuisances.

    >>> from pmh_lightning.nuisance import Isotropic
    >>> Isotropic(0.1) + Isotropic(0.2)
    Isotropic(sigma=0.1) + Isotropic(sigma=0.2)
    """

    _stored_arguments = ("parts",)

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

    def _inner_nuisances(self) -> Sequence[Nuisance]:
        return self.parts

    def _around(self, inner: Sequence[Nuisance]) -> Nuisance:
        return Sum(inner)

    def _placements(self) -> list["Placement"]:
        parts = [placement for part in self.parts for placement in part._placements()]
        return parts if any(part.layer or part.tokens is not None for part in parts) else [Placement(self)]

    def _covariance_factor(self, x: Tensor) -> Tensor | None:
        factors = [factor for part in self.parts if (factor := part._covariance_factor(x)) is not None]
        return torch.cat(factors) if len(factors) == len(self.parts) else None

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


@dataclass(frozen=True)
class Placement:
    """A nuisance of one tensor: that at ``layer`` or, without one, where the callback adds δ."""

    nuisance: Nuisance
    layer: str | None = None
    tokens: Tensor | None = None


def innermost(nuisance: Nuisance) -> list[Nuisance]:
    """The nuisances that are left when every sum and wrapper is taken apart."""
    inner = nuisance._inner_nuisances()
    return [leaf for part in inner for leaf in innermost(part)] if inner else [nuisance]


def map_innermost(nuisance: Nuisance, change: Callable[[Nuisance], Nuisance]) -> Nuisance:
    """The same sums and wrappers, with ``change`` applied to each of the innermost nuisances."""
    inner = nuisance._inner_nuisances()
    return nuisance._around([map_innermost(part, change) for part in inner]) if inner else change(nuisance)


def require_nuisance(argument: str, given: object) -> None:
    if not isinstance(given, Nuisance):
        raise PMHError(
            f"{argument}: got {type(given).__name__}, which is not a nuisance. "
            "Use Isotropic(sigma), Subspace(basis, sigma), or Transform(fn) around an augmentation."
        )
