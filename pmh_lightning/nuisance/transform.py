import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Generator, Tensor, nn

from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.nuisance.base import Nuisance
from pmh_lightning.nuisance.frames import are_pixels, as_frames, float_dtype
from pmh_lightning.nuisance.own_generators import generators_in, seeded
from pmh_lightning.randomness import derive_seed, forked, generator_for

#: A flip that acts on half of the draws escapes this many once in 4,096 times.
_PROBES = 12


class Transform(Nuisance):
    """A nuisance made from an augmentation, so that x + δ = fn(x).

    The augmentation must keep the shape of the batch and leave the targets valid.

    Args:
        fn: A function or a module from a batch to the augmented batch. It may draw from the global random generators of
            torch, NumPy and Python, or from generators that it holds, and a callback seeds them all for it and restores
            them afterwards. If it asks for images of dtype uint8, it is given them.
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
    #: The shape, dtype and device of one sample of the batch that was checked last.
    _form: tuple[tuple[int, ...], torch.dtype, str] = ((1, 3, 64, 64), torch.float32, "cpu")

    # A config can name a class only where the annotation names one.
    def __init__(self, fn: nn.Module | Callable[..., Any], *, per_row: bool = False) -> None:
        if not callable(fn):
            raise PMHError(f"`fn`: got {type(fn).__name__}, but it must be a function from a batch to a batch.")
        self.fn = fn
        self.per_row = per_row

    @property
    def moves_pixels(self) -> bool:
        """Whether the augmentation moves things within an image, which is found by following a spot through it."""
        shape, dtype, device = self._form
        if len(shape) not in (4, 5):
            return False
        blank = torch.full(shape, 64 if dtype == torch.uint8 else 0.25, dtype=dtype, device=device)
        marked, (height, width) = blank.clone(), as_frames(blank).shape[-2:]
        spot = _off_centre(height), _off_centre(width)
        as_frames(marked)[..., spot[0], spot[1]] = 153 if dtype == torch.uint8 else 0.6
        for seed in range(_PROBES):
            before, after = (x + self.sample(x, generator_for(device, seed)) for x in (blank, marked))
            if _has_left(spot, as_frames(after - before).abs().sum(dim=(0, 1, 2))):
                return True
        return False

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        seed = None if generator is None else _next_seed(generator)
        try:
            return self._delta(x, seed)
        except (RuntimeError, TypeError, ValueError) as error:
            if "uint8" not in str(error) or self._takes_bytes or x.dtype == torch.uint8:
                raise
            if not are_pixels(x):
                raise PMHError(
                    f"{self!r} takes images as bytes, but these run from {x.min():.3g} to {x.max():.3g} and not from "
                    "0 to 1. Say how they were normalised: `InPixels(Transform(fn), mean=mean, std=std)`."
                ) from error
        self._takes_bytes = True
        return self._delta(x, seed)

    def check(self, x: Tensor) -> None:
        self._form = (tuple(x.shape), x.dtype, str(x.device))
        vars(self).pop("_own_generators", None)
        changed, again = (x + self.sample(x, generator_for(x.device)) for _ in range(2))
        if not torch.allclose(changed, again, rtol=1e-3, atol=1e-5, equal_nan=True):
            warnings.warn(
                f"{self!r} gave two results for one seed, so seeded runs will differ. It draws from a generator that "
                "cannot be reached, or keeps a count. Make it draw from the global generator of torch or NumPy.",
                PMHWarning,
                stacklevel=1,
            )
        pairs = zip(x, changed, strict=True) if x.ndim > 3 and x.dtype != torch.uint8 else ()
        if any(not are_pixels(a) and b.min() > -1e-5 and b.max() < 1 + 1e-5 for a, b in pairs):
            warnings.warn(
                f"{self!r} has clamped images that run from {x.min():.3g} to {x.max():.3g} to between 0 and 1, as "
                "torchvision's colour transforms do, so δ is mostly that clamp. Say how the images were normalised: "
                "`InPixels(Transform(fn), mean=mean, std=std)`.",
                PMHWarning,
                stacklevel=1,
            )

    @cached_property
    def _own_generators(self) -> list[Any]:
        return generators_in(self.fn)

    def __getstate__(self) -> dict[str, Any]:
        """A copy finds its own generators, as those among a module's globals are not copied, and its own device."""
        found = ("_own_generators", "_form")
        return {name: value for name, value in super().__getstate__().items() if name not in found}

    def _delta(self, x: Tensor, seed: int | None) -> Tensor:
        with ExitStack() as seeding, torch.no_grad():
            if seed is not None:
                seeding.enter_context(forked(x.device, seed))
                seeding.enter_context(seeded(self._own_generators, seed))
            return (torch.cat([self._apply(row) for row in x.split(1)]) if self.per_row else self._apply(x)) - x

    def _apply(self, x: Tensor) -> Tensor:
        """``fn(x)`` in the units of ``x``."""
        converts = self._takes_bytes and x.dtype != torch.uint8
        # A copy either way, since fn may work in place.
        result = self.fn((255 * x).round().clamp(0, 255).to("cpu", torch.uint8) if converts else x.clone())
        if not isinstance(result, Tensor) or result.shape != x.shape:
            found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise PMHError(
                f"Transform: `fn` turned a batch of shape {tuple(x.shape)} into {found}. It must return a tensor of "
                "the same shape."
            )
        changed = result.to(x.device, float_dtype(x))
        return changed / 255 if converts and not result.is_floating_point() else changed

    def __repr__(self) -> str:
        return f"Transform({name_of(self.fn)}{', per_row=True' if self.per_row else ''})"


def name_of(fn: Callable[..., Any]) -> str:
    """A name for ``fn`` without a memory address, which would make a resumed study look like another one."""
    return getattr(fn, "__qualname__", None) or re.sub(r" at 0x\w+", "", " ".join(repr(fn).split()))


def _off_centre(side: int) -> slice:
    """A span of whole JPEG blocks if the image has room, since compression smears anything smaller over its block."""
    size = 8 * max(1, side // 64) if side >= 16 else side // 4 + 1
    start = size * (side // size // 4)
    return slice(start, start + size)


def _has_left(spot: tuple[slice, slice], effect: Tensor) -> bool:
    """Whether the spot's strongest effect lies to one side of it. A blur spreads evenly, and erasing only hides."""
    strong = (effect > effect.max() / 2).nonzero().float()
    if not len(strong) or len(strong) > effect.numel() / 4:  # it was hidden, or it changed a statistic of the image
        return False
    for places, span in zip(strong.T, spot, strict=True):
        before, after = span.start - float(places.min()), float(places.max()) - (span.stop - 1)
        if max(before, after) >= 1 and abs(before - after) >= 2:
            return True
    return False


def _next_seed(generator: Generator) -> int:
    """A seed read from the generator's state, which lives on the host: a drawn one would wait for the device."""
    seed = derive_seed(generator.get_state().numpy().tobytes().hex())
    torch.rand(1, generator=generator, device=generator.device)
    return seed
