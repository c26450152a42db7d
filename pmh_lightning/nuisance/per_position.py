from collections.abc import Sequence

from torch import Generator, Tensor

from pmh_lightning._batches.pooling import by_position, features_and_last, pooled
from pmh_lightning.nuisance.base import Nuisance, Wrapper


class PerPosition(Wrapper):
    """A nuisance that acts on each token, frame or pixel, and so suits sequences and feature maps of any size.

    Args:
        nuisance: The nuisance that acts on the features of one position.
        dim: The dimension of a batch that holds those features, or a list of dimensions. Use -1 for token embeddings
            and 1 for channels.
        shared: Whether all positions of a sample get the same δ, as under a style or an accent.

    Example:
        >>> import torch
        >>> from pmh_lightning.nuisance import Isotropic
        >>> delta = PerPosition(Isotropic(1.0), shared=True).sample(torch.zeros(2, 5, 3))
        >>> bool((delta[:, 0] == delta[:, 4]).all())
        True
    """

    _stored_arguments = ("nuisance", "dim", "shared")

    def __init__(self, nuisance: Nuisance, dim: int | Sequence[int] = -1, *, shared: bool = False) -> None:
        super().__init__(nuisance)
        self.shared = shared
        self.dim = [dim] if isinstance(dim, int) else list(dim)

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        delta = self.nuisance.sample(self._as_rows(x), generator)
        return self._spread(delta.unflatten(0, (len(x), -1)), x)

    def check(self, x: Tensor) -> None:
        self.nuisance.check(self._as_rows(x))

    def _spread(self, delta: Tensor, x: Tensor) -> Tensor:
        """``(batch, positions or 1, *features)`` laid out as the batch ``x`` is."""
        dims, last = features_and_last(x, self.dim)
        moved = x.movedim(dims, last).shape
        delta = delta.expand(-1, moved[1 : -len(dims)].numel(), *delta.shape[2:])
        return delta.reshape(len(delta), *moved[1:]).movedim(last, dims)

    def _like(self, nuisance: Nuisance) -> "PerPosition":
        return PerPosition(nuisance, self.dim, shared=self.shared)

    def _covariance_factor(self, x: Tensor) -> Tensor | None:
        inner = self.nuisance._covariance_factor(pooled(x, self.dim)) if self.shared else None
        return None if inner is None else self._spread(inner[:, None], x)

    def _as_rows(self, x: Tensor) -> Tensor:
        return pooled(x, self.dim) if self.shared else by_position(x, self.dim).flatten(0, 1)

    def __repr__(self) -> str:
        return f"PerPosition({self.nuisance!r}, dim={self.dim}, shared={self.shared})"
