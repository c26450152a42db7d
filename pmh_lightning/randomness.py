"""Random streams that leave the global generators, and so data order and dropout, as they were."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive_seed(*parts: int | str) -> int:
    """A seed that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def generator_for(device: torch.device | str, *parts: int | str) -> torch.Generator:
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
    """Undo the block's draws from the global generators, which start from ``seed`` if one is given."""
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
