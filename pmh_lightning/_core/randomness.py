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
    """Where the global generators of Python, NumPy and torch (the CPU's and ``device``'s) stand now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()
        self._torch = [torch.get_rng_state()]
        if device.type != "cpu":
            self._torch.append(torch.get_device_module(device).get_rng_state(device))

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch[0])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._torch[1], self._device)

    def has_advanced(self) -> bool:
        """Whether anything has been drawn since."""
        now = RandomState(self._device)
        return not (
            all(map(torch.equal, self._torch, now._torch))
            and self._python == now._python
            and all(map(np.array_equal, self._numpy[1:], now._numpy[1:]))
        )

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw again what was drawn from here on, then carry on as if nothing had been."""
        with forked(self._device):
            self.restore()
            yield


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
