"""Choices of samples that are the same in every run."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pmh_lightning.errors import require_number
from pmh_lightning.randomness import derive_seed


def held_out(groups: ArrayLike, share: float, purpose: str = "validation") -> NDArray[np.bool_]:
    """Which samples belong to a ``share`` of the groups, at least one."""
    distinct = np.unique(groups)
    return np.isin(groups, in_fixed_order(distinct.tolist(), purpose)[: max(1, round(share * len(distinct)))])


def in_fold(groups: ArrayLike, fold: int, folds: int) -> NDArray[np.bool_]:
    """Which samples belong to one of ``folds`` equal parts of the groups."""
    return np.isin(groups, in_fixed_order(np.unique(groups).tolist(), "folds")[fold::folds])


def in_fixed_order(keys: list[Any], purpose: str) -> list[Any]:
    """Shuffled by a hash of each key, which no version of a random number generator can change."""
    return sorted(keys, key=partial(derive_seed, purpose))


def first_rows(argument: str, count: int | None, rows: Any) -> Any:
    """For a reduced run, as many as the DataModule's ``argument`` asks for. None is all."""
    if count is not None:
        require_number(argument, count, positive=True, at_most=len(rows))
    return rows[:count]
