from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from pmh_tasks.common.graphs import with_noise

NOISE_LEVELS = (0.01, 0.02, 0.05, 0.1)


def position_noise(levels: Iterable[float]) -> dict[str, Callable[[Any], Any]]:
    """Gaussian noise on each coordinate of each atom, at each σ in ångström."""
    return {f"noise_{sigma:g}": partial(with_noise, "pos", sigma) for sigma in levels}
