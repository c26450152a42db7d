"""From what each sample is called to what a model learns: a class's number, or a quantity."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmh_lightning.domains.groups import HELD_OUT
from pmh_lightning.domains.limits import MOST_CLASSES
from pmh_lightning.domains.names import places
from pmh_lightning.errors import PMHError, listed, note

NO_CLASS = -1
_FEWEST_SOURCE_ROWS = 20
_MOST_FOREIGN_CLASSES_SHOWN = 15


@dataclass(frozen=True)
class Labels:
    """Where a sample has none, a class is ``NO_CLASS`` and a quantity is NaN. A quantity has no ``classes``.

    ``foreign`` counts, by name, the deployment's samples of classes that the source lacks, and ``is_foreign`` marks
    them.
    """

    source: Tensor
    deployment: Tensor
    classes: list[str] | None
    foreign: Counter[str]
    is_foreign: Tensor


def has_label(labels: Tensor) -> Tensor:
    return ~labels.isnan() if labels.is_floating_point() else labels != NO_CLASS


def unlabelled(rows: int, like: Tensor) -> Tensor:
    return like.new_full((rows,), torch.nan if like.is_floating_point() else NO_CLASS)


def of_classes(path: Path, source: Sequence[str], deployment: Sequence[str], case_sensitive: bool) -> Labels:
    """A sample without a label has an empty name."""
    classes = _classes(path, Counter(source), case_sensitive)
    names = list({*source, *deployment})
    numbers = dict(zip(names, places(names, classes, case_sensitive=case_sensitive).tolist(), strict=True))
    first, second = (torch.tensor([numbers[name] for name in side], dtype=torch.long) for side in (source, deployment))
    is_foreign = [name != "" and numbers[name] == NO_CLASS for name in deployment]
    foreign = Counter(name for name, is_so in zip(deployment, is_foreign, strict=True) if is_so)
    return Labels(first, second, classes, foreign, torch.tensor(is_foreign, dtype=torch.bool))


def of_quantity(path: Path, source: np.ndarray, deployment: np.ndarray) -> Labels:
    given = source[~np.isnan(source)]
    _note_unlabelled(len(source) - len(given))
    if len(given) < _FEWEST_SOURCE_ROWS or np.ptp(given) == 0:
        raise PMHError(
            f"{path} has {len(given)} labelled rows with {len(set(given))} different values. A study needs a label "
            f"that varies, and {_FEWEST_SOURCE_ROWS} rows at the very least."
        )
    if given.std() < 1e-5 * np.abs(given).max():
        raise PMHError(
            f"{path}: the label varies too little beside its size of {np.abs(given).max():.3g} to be held in 32 bits. "
            "Subtract a round number from it."
        )
    first, second = (torch.tensor(side, dtype=torch.float32) for side in (source, deployment))
    return Labels(first, second, None, Counter(), torch.zeros(len(second), dtype=torch.bool))


def label_shift(labels: Labels) -> dict[str, Any]:
    """Each side's samples and, of those that have labels, the count of each class or the quantity's quantiles."""
    sides = [side[has_label(side)] for side in (labels.source, labels.deployment)]
    rows = {"rows": [len(labels.source), len(labels.deployment)]}
    if labels.classes is None:
        return rows | {"quantiles": [np.quantile(s, [0.05, 0.5, 0.95]).tolist() if len(s) else None for s in sides]}
    counts = zip(*(side.bincount(minlength=len(labels.classes)).tolist() for side in sides), strict=True)
    foreign = {name: (0, count) for name, count in labels.foreign.most_common(_MOST_FOREIGN_CLASSES_SHOWN)}
    return rows | {"class_counts": dict(zip(labels.classes, counts, strict=True)) | foreign}


def _classes(path: Path, counts: Counter[str], case_sensitive: bool) -> list[str]:
    """Each keeps its first spelling."""
    _note_unlabelled(counts.pop("", 0))
    spellings: dict[str, list[str]] = {}
    for name in counts:
        spellings.setdefault(name if case_sensitive else name.casefold(), []).append(name)
    if len(spellings) < 2 or counts.total() < _FEWEST_SOURCE_ROWS:
        raise PMHError(
            f"{path} has {counts.total()} labelled samples in {len(spellings)} classes. A study needs two classes or "
            f"more, and {_FEWEST_SOURCE_ROWS} samples at the very least."
        )
    if len(spellings) > MOST_CLASSES:
        raise PMHError(f"{path} has {len(spellings):,} classes, and the limit is {MOST_CLASSES:,}. Join some of them.")
    joined = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    if joined:
        note(
            f"Labels that differ only in letter case are one class: {listed(joined)}. To keep them apart, give "
            "`--data.case_sensitive true`."
        )
    rare = [names[0] for names in spellings.values() if sum(counts[name] for name in names) * HELD_OUT < 1]
    if rare:
        note(f"The source's classes {listed(rare)} have too few samples to be tested. Check whether they are misspelt.")
    return [spellings[key][0] for key in sorted(spellings)]


def _note_unlabelled(rows: int) -> None:
    if rows:
        note(f"{rows:,} samples of the source have no label, and are left out.")
