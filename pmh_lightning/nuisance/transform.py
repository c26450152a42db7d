import re
from collections.abc import Callable

import torch
from torch import Generator, Tensor

from pmh_lightning._core.randomness import derive_seed, forked
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance.base import Nuisance


class Transform(Nuisance):
    """x + δ = fn(x): any augmentation that keeps the shape, and leaves the targets valid.

    Args:
        fn: Takes a batch and returns one. Its draws from the global generators of torch, NumPy and Python are
            seeded from ours and then undone.
        per_row: Call ``fn`` on each row, as a batch of one. Most of torchvision's transforms draw their parameters
            once a call, so without this every row of a batch gets the same change.

    >>> Transform(lambda x: 2 * x).sample(torch.ones(1, 2))
    tensor([[1., 1.]])
    """

    def __init__(self, fn: Callable[[Tensor], Tensor], *, per_row: bool = False) -> None:
        if not callable(fn):
            raise PMHError(f"fn: got {type(fn).__name__}, but it must be a function from a batch to a batch.")
        self.fn = fn
        self.per_row = per_row

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        with torch.no_grad():
            if generator is None:
                return self._transformed(x) - x
            with forked(x.device, _next_seed(generator)):
                return self._transformed(x) - x

    def check(self, x: Tensor) -> None:
        self.sample(x, Generator(x.device))

    def _transformed(self, x: Tensor) -> Tensor:
        return torch.cat([self._apply(row) for row in x.split(1)]) if self.per_row else self._apply(x)

    def _apply(self, x: Tensor) -> Tensor:
        result = self.fn(x.clone())  # fn may work in place
        if not isinstance(result, Tensor) or result.shape != x.shape:
            found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise PMHError(
                f"Transform: fn turned a batch of shape {tuple(x.shape)} into {found}. "
                "It must return a tensor of the same shape."
            )
        return result.to(x)

    def __repr__(self) -> str:
        # Memory addresses would make one study look like another when it is resumed.
        name = getattr(self.fn, "__qualname__", None) or re.sub(r" at 0x\w+", "", " ".join(repr(self.fn).split()))
        return f"Transform({name}{', per_row=True' if self.per_row else ''})"


def _next_seed(generator: Generator) -> int:
    """A seed read from the generator's state, which lives on the host: a drawn one would wait for the device."""
    seed = derive_seed(generator.get_state().numpy().tobytes().hex())
    torch.rand(1, generator=generator, device=generator.device)
    return seed
