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
    """The base class of nuisances: random changes δ of an input that keep its label.

    To make a nuisance of your own, subclass it and write ``sample``. Two nuisances can be added with ``+``.

    Example:
        >>> import torch
        >>> class Offset(Nuisance):
        ...     def sample(self, x, generator=None):
        ...         return torch.randn(len(x), 1, generator=generator, dtype=x.dtype, device=x.device).expand_as(x)
        >>> Offset().sample(torch.zeros(4, 3)).shape
        torch.Size([4, 3])
    """

    #: Whether δ is normal with a mean of zero, so that the energies of several such draws add up.
    _is_centred_gaussian: ClassVar[bool] = False

    @property
    def moves_pixels(self) -> bool:
        """Whether it moves things within an image, as a warp does, and so would make masks, boxes or keypoints wrong.

        A nuisance of your own that does so should set this to True.
        """
        return any(part.moves_pixels for part in self._inner_nuisances())

    @abstractmethod
    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        """Draw one change δ for each sample of a batch.

        Args:
            x: The batch, of shape ``(batch, ...)``. It is left unchanged.
            generator: The source of random numbers, on the device of ``x``. By default the global one is used.

        Returns:
            The changes δ, with the shape, dtype and device of ``x``. The perturbed batch is ``x + δ``. The image
            nuisances also take bytes, and then give a float32 δ in the same units.
        """

    def check(self, x: Tensor) -> None:
        """Check that the nuisance suits batches like ``x``. A callback does this before it perturbs, not at every step.

        Args:
            x: A batch of the tensor that δ is added to, of shape ``(batch, ...)``.

        Raises:
            PMHError: If the nuisance cannot perturb such a batch.
        """

    def __add__(self, other: "Nuisance") -> "Nuisance":
        return Sum([self, other])

    def __getstate__(self) -> dict[str, Any]:
        """Copies that were kept on a device stay behind, since the process that unpickles may not have that device."""
        return {name: {} if name == "_on_device" else value for name, value in vars(self).items()}

    def save(self, path: str | Path) -> None:
        """Write the nuisance to a safetensors file, which ``Nuisance.load`` reads.

        Args:
            path: The file to write.

        Raises:
            PMHError: If the nuisance is defined by code, as a ``Transform`` or a subclass of your own is.
        """
        files.save(self, Path(path).expanduser())

    @staticmethod
    def load(path: str | Path) -> "Nuisance":
        """Read a nuisance from a file that ``save`` wrote.

        Args:
            path: The file to read.

        Returns:
            The nuisance, of the class that was saved.

        Raises:
            PMHError: If the file cannot be read or holds no nuisance.
        """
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
        """L in Σ = LᵀL, of shape ``(directions, *input shape)``, if the covariance has such a form."""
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
    """The sum of several nuisances. Each part is drawn independently, so their covariances add.

    Adding two nuisances with ``+`` makes one.

    Args:
        parts: The nuisances to add up.

    Raises:
        PMHError: If ``parts`` is empty or holds anything but nuisances.

    Example:
        >>> from pmh_lightning.nuisance import Isotropic
        >>> Isotropic(0.1) + Isotropic(0.2)
        Isotropic(sigma=0.1) + Isotropic(sigma=0.2)
    """

    _stored_arguments = ("parts",)

    def __init__(self, parts: Sequence[Nuisance]) -> None:
        if not isinstance(parts, Sequence) or not parts:
            raise PMHError("`parts`: give a list of one nuisance or more.")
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
            f"`{argument}`: got {type(given).__name__}, which is not a nuisance. Use `Isotropic(sigma)`, "
            "`Subspace(basis, sigma)`, or `Transform(fn)` around an augmentation."
        )
