"""Lines up the same samples as the source and the deployment measure them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pmh_lightning.errors import PMHError, listed, note

_FEWEST_PAIRS = 2


def by_id(paths: Sequence[Path], ids: Sequence[Sequence[str]]) -> list[np.ndarray]:
    """The rows of each side that have a partner, in the order of the first."""
    first, second = (pd.Index(side) for side in ids)
    for path, side in zip(paths, (first, second), strict=True):
        if "" in side:
            raise PMHError(f"`pairs`: a row of {path} has no id. Give it one, or remove it.")
        if not side.is_unique:
            raise PMHError(f"`pairs`: {path} has {listed(side[side.duplicated()].unique())} more than once. Keep one.")
    partners = second.get_indexer(first)
    if (partners >= 0).sum() < _FEWEST_PAIRS:
        raise PMHError(
            f"`pairs`: {paths[0]} has {listed(first[:3])} and {paths[1]} has {listed(second[:3])}, and fewer than "
            f"{_FEWEST_PAIRS} samples are in both. Name a sample alike on both sides."
        )
    lone = first.symmetric_difference(second)
    if len(lone):
        note(f"The samples {listed(lone)} are left out of the pairs, as only one side has them.")
    return [np.flatnonzero(partners >= 0), partners[partners >= 0]]


def in_order(paths: Sequence[Path], lengths: Sequence[int], advice: str) -> list[np.ndarray]:
    if lengths[0] != lengths[1] or lengths[0] < _FEWEST_PAIRS:
        raise PMHError(
            f"`pairs`: {paths[0]} has {lengths[0]:,} samples and {paths[1]} has {lengths[1]:,}. Give the same "
            f"{_FEWEST_PAIRS} or more in the same order, or {advice}."
        )
    return [np.arange(lengths[0])] * 2
