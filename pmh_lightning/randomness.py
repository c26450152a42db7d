"""Random streams that leave the global generators, and so data order and dropout, as they were."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

__all__ = ["derive_seed", "forked", "generator_for"]


def derive_seed(*parts: int | str) -> int:
    """Make a seed that is the same in every process.

    Args:
        *parts: The numbers and words that the seed depends on.

    Returns:
        A whole number below 2⁵⁶.

    Example:
        >>> derive_seed("shift", 3) == derive_seed("shift", 3) != derive_seed("shift", 4)
        True
    """
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def generator_for(device: torch.device | str, *parts: int | str) -> torch.Generator:
    """Make a random generator of its own for one purpose.

    Args:
        device: The device that it draws on.
        *parts: The numbers and words that its seed depends on.

    Returns:
        The seeded generator.

    Example:
        >>> generator_for("cpu", "split").initial_seed() == derive_seed("split")
        True
    """
    return torch.Generator(device).manual_seed(derive_seed(*parts))


class RandomState:
    """Where the global generators of Python, NumPy and torch (the CPU's and ``device``'s) stand now.

    The first two take long to read and to set, so they are left out if ``only_torch``.
    """

    def __init__(self, device: torch.device, *, only_torch: bool = False) -> None:
        self._device = device
        self._others: Any = None if only_torch else (random.getstate(), np.random.get_state())
        self._torch = [torch.get_rng_state()]
        if device.type != "cpu":
            self._torch.append(torch.get_device_module(device).get_rng_state(device))

    def restore(self) -> None:
        if self._others is not None:
            random.setstate(self._others[0])
            np.random.set_state(self._others[1])
        torch.set_rng_state(self._torch[0])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._torch[1], self._device)

    def of_drawn(self) -> "RandomState | None":
        """This state, of torch alone if nothing else has drawn since, or None if nothing has drawn at all."""
        now = RandomState(self._device)
        (python, numpy), (python_now, numpy_now) = self._others, now._others
        if python != python_now or numpy[2:] != numpy_now[2:] or numpy[1].tobytes() != numpy_now[1].tobytes():
            return self
        if all(map(torch.equal, self._torch, now._torch)):
            return None
        now._others, now._torch = None, self._torch
        return now

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw again what was drawn from here on, then carry on as if nothing had been."""
        now = RandomState(self._device, only_torch=self._others is None)
        try:
            self.restore()
            yield
        finally:
            now.restore()


@contextmanager
def forked(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Undo a block's draws from the global generators of Python, NumPy and torch.

    Args:
        device: The device whose generator is put back, besides the CPU's.
        seed: The seed that the generators start from in the block. By default they go on as they stand.

    Returns:
        A context manager.

    Example:
        >>> with forked(torch.device("cpu")):
        ...     inside = torch.rand(1)
        >>> inside.equal(torch.rand(1))
        True
    """
    before = RandomState(device)
    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
        yield
    finally:
        before.restore()
