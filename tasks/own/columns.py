"""Which of two tables' columns a model reads, and the encoding that the training rows give them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pmh_tasks.own import screening

from pmh_lightning._inputs.cells import Column
from pmh_lightning._inputs.encoding import Categories, Numbers, without_codes
from pmh_lightning._inputs.notes import listed, note
from pmh_lightning._inputs.table import DataTable
from pmh_lightning.errors import PMHError


@dataclass(frozen=True)
class Choices:
    """What the user said of the source's columns, each under the name that it has there."""

    unused: Collection[str]
    kept: Collection[str]
    categories: Collection[str]
    missing: Mapping[str, list[float]]
    case_sensitive: bool
    safeguards: bool


@dataclass(frozen=True)
class Feature:
    """A column's values in the source and in the deployment, which are NaN where they are missing.

    A category's values are places in ``names``. Numbers have no names, and may have had ``codes`` for a missing value.
    """

    name: str
    source: np.ndarray
    deployment: np.ndarray
    names: list[str] | None
    codes: list[float]

    def fitted(self, training_rows: np.ndarray, case_sensitive: bool) -> Numbers | Categories:
        """Numbers are standardised and categories one-hot. A missing category is one of its own."""
        values = self.source[training_rows]
        is_missing = np.isnan(values)
        present = values[~is_missing]
        if self.names is not None:
            known = [self.names[int(place)] for place in np.unique(present)] + [""] * bool(is_missing.any())
            return Categories(self.name, sorted(known), case_sensitive)
        median = float(np.median(present)) if len(present) else 0.0
        filled = np.where(is_missing, median, values)
        scale = float(filled.std()) if len(present) and np.ptp(present) else 1.0
        return Numbers(self.name, float(filled.mean()), scale, median, self.codes)


def features_of(
    source: DataTable, deployment: DataTable, label: np.ndarray, choices: Choices
) -> tuple[list[Feature], dict[str, str]]:
    """Those that the model reads, and why each of the other columns is left out."""
    columns = [column for name, column in source.columns.items() if name not in choices.unused]
    left_out = {c.name: why for c in columns if (why := _why_left_out(c, deployment.find(c.name), label, choices))}
    for why in dict.fromkeys(left_out.values()):
        names = [name for name in left_out if left_out[name] == why]
        note(f"The columns {listed(names)} are left out, as {why}.")
    if left_out and choices.safeguards:
        note("To use a column that was left out, give `--data.keep '[NAME]'`.")
    if not (columns := [column for column in columns if column.name not in left_out]):
        raise PMHError(
            f"{source.origin} has no column to learn from besides the label"
            + "".join(f"; {name!r} is left out, as {why}" for name, why in list(left_out.items())[:3])
            + ". Give columns of numbers, or name some in `--data.keep`."
        )
    if missing := [column.name for column in columns if deployment.find(column.name) is None]:
        raise PMHError(
            f"{deployment.origin} lacks the source's columns {listed(missing)}; it has {listed(deployment.columns)}. "
            f"Name them alike, or leave them out with `--data.ignore '[{missing[0]}]'`."
        )
    features = [_feature(source, deployment, column, choices) for column in columns]
    _note_what_was_read(features)
    return features, left_out


def numbers_of(name: str, sides: list[np.ndarray], choices: Choices) -> tuple[list[np.ndarray], list[float]]:
    """Each side's with NaN in the place of a code for a missing value, and those codes."""
    if name in choices.missing or not choices.safeguards:
        codes = [float(code) for code in choices.missing.get(name, [])]
    else:
        codes = screening.missing_codes(np.concatenate(sides))
    return [without_codes(side, codes) for side in sides], codes


def _is_category(column: Column, choices: Choices) -> bool:
    return column.name in choices.categories or not column.holds_numbers


def _why_left_out(column: Column, other: Column | None, label: np.ndarray, choices: Choices) -> str | None:
    if column.name in choices.kept or column.name in choices.categories:
        return None
    if (why := screening.why_unusable(column)) or not choices.safeguards:
        return why
    return screening.why_misleading(column, other, label, _is_category(column, choices))


def _feature(source: DataTable, deployment: DataTable, column: Column, choices: Choices) -> Feature:
    other = deployment.require("columns", column.name)
    if not _is_category(column, choices):
        advice = f", or read the column as categories with `--data.categories '[{column.name}]'`"
        sides = [source.numbers_of(column, advice), deployment.numbers_of(other, advice)]
        (first, second), codes = numbers_of(column.name, sides, choices)
        return Feature(column.name, first, second, None, codes)
    first, own = column.names(by_value=not choices.safeguards)
    second, theirs = other.names(by_value=not choices.safeguards, keeps_minus="-" in own)
    keys = [(name if choices.case_sensitive else name.casefold()) or None for name in (*own, *theirs)]
    found, names = pd.factorize(np.array(keys, dtype=object))
    found = np.where(found < 0, np.nan, found)
    return Feature(column.name, found[first], found[len(own) + second], list(names), [])


def _note_what_was_read(features: list[Feature]) -> None:
    numbers = [feature for feature in features if feature.names is None]
    if texts := [feature.name for feature in features if feature.names is not None]:
        note(f"The columns {listed(texts)} are read as categories.")
    if coded := [f"{code:g} in {feature.name}" for feature in numbers for code in feature.codes]:
        note(
            f"These are read as codes for a missing value: {listed(coded)}. To name a column's codes yourself, or "
            "none, give `--data.missing '{NAME: []}'`."
        )
    for side in ("source", "deployment"):
        gaps = {feature.name: int(np.isnan(getattr(feature, side)).sum()) for feature in numbers}
        if holed := {name: count for name, count in gaps.items() if count}:
            note(
                f"The {side} lacks values in the columns {listed(holed)}, {sum(holed.values()):,} in all. Each is "
                "taken to be its column's median in the training rows."
            )
    if apart := [feature.name for feature in numbers if _lie_apart(feature.source, feature.deployment)]:
        note(
            f"In the columns {listed(apart)}, no value of the deployment lies within the source's range. Look for "
            "other units. If one only tells where or when a row was recorded, leave it out with `--data.ignore`."
        )


def _lie_apart(first: np.ndarray, second: np.ndarray) -> bool:
    """``fmin`` and ``fmax`` pass over NaN."""
    return bool(np.fmin.reduce(second) > np.fmax.reduce(first) or np.fmax.reduce(second) < np.fmin.reduce(first))
