import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.nuisance.base import Nuisance
from pmh_lightning.randomness import derive_seed, forked, generator_for

_MOST_OUT_OF_RANGE = 0.1


class Transform(Nuisance):
    """A nuisance made from an augmentation, so that x + δ = fn(x).

    The augmentation must keep the shape of the batch and leave the targets valid.

    Args:
        fn: A function from a batch to the augmented batch. It may draw from the global random generators of torch,
            NumPy and Python, which a callback seeds for it and restores afterwards. If it asks for images of dtype
            uint8, a callback converts them.
        per_row: Whether to call ``fn`` on each sample, as a batch of one. Most of torchvision's transforms draw their
            parameters once a call, so without this every sample of a batch gets the same change.

    Raises:
        PMHError: If ``fn`` is not callable.

    Example:
        >>> Transform(lambda x: 2 * x).sample(torch.ones(1, 2))
        tensor([[1., 1.]])
    """

    #: Whether ``fn`` has asked for images of dtype uint8, as torchvision's JPEG does.
    _takes_bytes = False

    def __init__(self, fn: Callable[[Tensor], Tensor], *, per_row: bool = False) -> None:
        if not callable(fn):
            raise PMHError(f"`fn`: got {type(fn).__name__}, but it must be a function from a batch to a batch.")
        self.fn = fn
        self.per_row = per_row

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        with torch.no_grad():
            if generator is None:
                return self._transformed(x) - x
            with forked(x.device, _next_seed(generator)):
                return self._transformed(x) - x

    def check(self, x: Tensor) -> None:
        try:
            changed = x + self.sample(x, generator_for(x.device))
        except PMHError:
            raise
        except (RuntimeError, TypeError, ValueError) as error:
            if "uint8" not in str(error) or self._takes_bytes:
                raise
            if not are_pixels(x):
                raise PMHError(
                    f"{self!r} takes images as bytes, but these run from {x.min():.3g} to {x.max():.3g} and not from "
                    "0 to 1. Say how they were normalised: `InPixels(Transform(fn), mean=mean, std=std)`."
                ) from error
            self._takes_bytes = True
            return self.check(x)
        if x.ndim > 3 and any(
            not are_pixels(a) and b.min() > -1e-5 and b.max() < 1 + 1e-5 for a, b in zip(x, changed, strict=True)
        ):
            warnings.warn(
                f"{self!r} has clamped images that run from {x.min():.3g} to {x.max():.3g} to between 0 and 1, as "
                "torchvision's colour transforms do, so δ is mostly that clamp. Say how the images were normalised: "
                "`InPixels(Transform(fn), mean=mean, std=std)`.",
                PMHWarning,
                stacklevel=1,
            )
        return None

    def _transformed(self, x: Tensor) -> Tensor:
        return torch.cat([self._apply(row) for row in x.split(1)]) if self.per_row else self._apply(x)

    def _apply(self, x: Tensor) -> Tensor:
        # A copy either way, since fn may work in place.
        result = self.fn((255 * x).round().clamp(0, 255).to("cpu", torch.uint8) if self._takes_bytes else x.clone())
        if not isinstance(result, Tensor) or result.shape != x.shape:
            found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise PMHError(
                f"Transform: `fn` turned a batch of shape {tuple(x.shape)} into {found}. It must return a tensor of "
                "the same shape."
            )
        return result.to(x) / 255 if self._takes_bytes and not result.is_floating_point() else result.to(x)

    def __repr__(self) -> str:
        return f"Transform({name_of(self.fn)}{', per_row=True' if self.per_row else ''})"


def name_of(fn: Callable[..., Any]) -> str:
    """A name for ``fn`` without a memory address, which would make a resumed study look like another one."""
    return getattr(fn, "__qualname__", None) or re.sub(r" at 0x\w+", "", " ".join(repr(fn).split()))


def are_pixels(x: Tensor) -> bool:
    """Whether the values run from 0 to 1, but for the few that resizing or random erasing may have put outside."""
    return float(((x < -0.01) | (x > 1.01)).float().mean()) < _MOST_OUT_OF_RANGE


def _next_seed(generator: Generator) -> int:
    """A seed read from the generator's state, which lives on the host: a drawn one would wait for the device."""
    seed = derive_seed(generator.get_state().numpy().tobytes().hex())
    torch.rand(1, generator=generator, device=generator.device)
    return seed
