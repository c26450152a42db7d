from abc import ABC, abstractmethod
from pathlib import Path

from torch import Generator, Tensor

from pmh_lightning.errors import PMHError


class Nuisance(ABC):
    """A distribution of label-preserving changes δ. Subclass it and write ``sample`` for one of your own."""

    @abstractmethod
    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        """One δ for each row of the batch ``x``, with its shape, dtype and device. ``x`` is left as it is."""

    def check(self, x: Tensor) -> None:  # noqa: B027 (most nuisances suit every input)
        """Raise if this nuisance does not suit batches like ``x``. Called once, so it may be slow."""

    # The modules that these methods need import this one.
    def __add__(self, other: "Nuisance") -> "Nuisance":
        from pmh_lightning.nuisance.sum import Sum

        return Sum([self, other])

    def save(self, path: str | Path) -> None:
        """Write a versioned safetensors file."""
        from pmh_lightning.nuisance import files

        files.save(self, Path(path).expanduser())

    @staticmethod
    def load(path: str | Path) -> "Nuisance":
        """Read a file that ``save`` wrote."""
        from pmh_lightning.nuisance import files

        return files.load(Path(path).expanduser())


def require_nuisance(argument: str, given: object) -> None:
    if not isinstance(given, Nuisance):
        raise PMHError(
            f"{argument}: got {type(given).__name__}, which is not a nuisance. "
            "Use Isotropic(sigma), Subspace(basis, sigma), or Transform(fn) around an augmentation."
        )
