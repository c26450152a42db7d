"""From two tables' columns to the numbers that a model takes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pmh_tasks.common.tables import name_key
from pmh_tasks.own.domains import listed, note
from pmh_tasks.own.table_files import holds_numbers
from torch import Tensor

from pmh_lightning.errors import PMHError

_MOST_CATEGORIES = 50


@dataclass(frozen=True)
class DataTable:
    path: Path
    cells: pd.DataFrame

    def find(self, name: str) -> str | None:
        """The column of that name or, if there is just one, of that name but for letter case and punctuation."""
        alike = [column for column in self.cells if name_key(column) == name_key(name)]
        return name if name in self.cells else alike[0] if len(alike) == 1 else None


def as_names(column: pd.Series) -> pd.Series:
    """As text, in which 1 and 1.0 are the same."""
    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    return column.astype("string").mask(numbers.notna(), numbers.map("{:.15g}".format))


def encoded(
    source: DataTable,
    deployment: DataTable,
    columns: Sequence[str],
    categories: Sequence[str],
    training_rows: np.ndarray,
) -> tuple[Tensor, Tensor]:
    """Numbers are standardised and categories one-hot, both by the source's training rows."""
    unusable = {name: why for name in columns if name not in categories and (why := _why_unusable(source, name))}
    for why in dict.fromkeys(unusable.values()):
        note(f"Left out, as {why}: the columns {listed(name for name in unusable if unusable[name] == why)}.")
    if not (matched := {name: deployment.find(name) for name in columns if name not in unusable}):
        raise PMHError(f"{source.path} has no column to learn from besides the label. Give columns of numbers.")
    if missing := [name for name, found in matched.items() if found is None]:
        raise PMHError(
            f"{deployment.path} lacks the source's columns {listed(missing)}; it has {listed(deployment.cells)}. "
            f"Name them alike, or leave them out with --data.ignore '[{missing[0]}]'."
        )
    blocks, texts, gaps = [], [], {}
    for name, other in matched.items():
        pair = source.cells[name], deployment.cells[other]
        if name in categories or not holds_numbers(pair[0]):
            blocks.append(_one_hot(name, pair, training_rows))
            texts.append(name)
            continue
        numbers = _numbers(source.path, pair[0]), _numbers(deployment.path, pair[1])
        blocks.append(_standardised(numbers, training_rows))
        gaps[name] = [int(np.isnan(side).sum()) for side in numbers]
    if texts:
        note(f"Read as categories: the columns {listed(texts)}.")
    for index, side in enumerate(("source", "deployment")):
        if holed := {name: counts[index] for name, counts in gaps.items() if counts[index]}:
            note(
                f"The {side} lacks {sum(holed.values()):,} values in the columns {listed(holed)}. Each is taken to be "
                "its column's median in the training rows."
            )
    first, second = (torch.from_numpy(np.column_stack(side).astype(np.float32)) for side in zip(*blocks, strict=True))
    return first, second


def _why_unusable(table: DataTable, name: str) -> str | None:
    present = table.cells[name].dropna()
    if present.empty:
        return "they are empty in the source"
    if not holds_numbers(present):
        has_many = present.str.casefold().nunique() > min(_MOST_CATEGORIES, len(present) / 2)
        return "they hold text with too many different values to be categories" if has_many else None
    counts_rows = present.dtype.kind == "f" and (present.diff().iloc[1:] == 1).all()
    is_named_so = re.fullmatch(r"(unnamed\d*|id|index|rowid)?", name_key(name)) and present.is_unique
    return "they only number the rows" if counts_rows or is_named_so else None


def _numbers(path: Path, column: pd.Series) -> np.ndarray:
    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    if (is_bad := column.notna() & ~np.isfinite(numbers)).any():
        row = is_bad.idxmax()
        raise PMHError(
            f"{path}, row {row}: {column.name} is {str(column[row])!r}, in a column of numbers. Mend or empty that "
            f"cell, or read the column as categories with --data.categories '[{column.name}]'."
        )
    return numbers.to_numpy()


def _standardised(sides: tuple[np.ndarray, np.ndarray], training_rows: np.ndarray) -> list[np.ndarray]:
    training = pd.Series(sides[0][training_rows]).dropna()
    median = training.median() if len(training) else 0.0
    filled = [np.where(np.isnan(side), median, side) for side in sides]
    mean, std = filled[0][training_rows].mean(), filled[0][training_rows].std()
    return [(side - mean) / (std if training.nunique() > 1 else 1) for side in filled]


def _one_hot(name: str, sides: tuple[pd.Series, pd.Series], training_rows: np.ndarray) -> list[np.ndarray]:
    """A missing value is a category of its own."""
    source, deployment = (as_names(side).str.casefold().fillna("") for side in sides)
    known = np.array(sorted(set(source.iloc[training_rows])), dtype=object)
    if new := sorted(set(deployment) - set(known)):
        note(f"In the deployment, {name!r} has the values {listed(new)}, which training lacks. They count as none.")
    return [side.to_numpy(dtype=object)[:, None] == known for side in (source, deployment)]
