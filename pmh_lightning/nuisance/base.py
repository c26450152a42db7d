from abc import ABC, abstractmethod

from torch import Generator, Tensor

from pmh_lightning.errors import PMHError


class Nuisance(ABC):
    """A distribution of label-preserving changes δ. Subclass it and write ``sample`` for one of your own."""

    @abstractmethod
    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        """One δ for each row of the batch ``x``, with its shape, dtype and device. ``x`` is left as it is."""

    def check(self, x: Tensor) -> None:  # noqa: B027 (most nuisances suit every input)
        """Raise if this nuisance does not suit batches like ``x``. Called once, so it may be slow."""


def require_nuisance(argument: str, given: object) -> None:
    if not isinstance(given, Nuisance):
        raise PMHError(
            f"{argument}: got {type(given).__name__}, which is not a nuisance. "
            "Use Isotropic(sigma), Subspace(basis, sigma), or Transform(fn) around an augmentation."
        )
