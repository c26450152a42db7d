"""Which of two tables' columns a model reads, and the encoding that the training rows give them."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pmh_lightning.domains.limits import FEWEST_ROWS_BEHIND_A_NUMBER
from pmh_lightning.domains.names import places
from pmh_lightning.domains.tables import screening
from pmh_lightning.domains.tables.cells import Column
from pmh_lightning.domains.tables.encoding import Categories, Numbers, without_codes
from pmh_lightning.domains.tables.table import DataTable
from pmh_lightning.errors import PMHError, listed, note


@dataclass(frozen=True)
class Choices:
    """What the user said of the source's columns, each under the name that it has there."""

    unused: Collection[str]
    kept: Collection[str]
    categories: Collection[str]
    missing: Mapping[str, list[float | str]]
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
    unit: str = ""

    def fitted(self, training_rows: np.ndarray, case_sensitive: bool) -> Numbers | Categories:
        """Numbers are standardised and categories one-hot. A missing category is one of its own.

        A category of very few rows gets no input, since an export would give away its name and their labels.
        """
        values = self.source[training_rows]
        is_missing = np.isnan(values)
        present = values[~is_missing]
        if self.names is not None:
            counts = np.bincount(present.astype(int), minlength=len(self.names))
            by_name = dict(zip(self.names, counts, strict=True)) | {"": is_missing.sum()}
            known = [name for name, count in by_name.items() if count >= FEWEST_ROWS_BEHIND_A_NUMBER]
            return Categories(self.name, sorted(known), case_sensitive)
        median = float(np.median(present)) if len(present) else 0.0
        filled = np.where(is_missing, median, values)
        scale = float(filled.std()) if len(present) and np.ptp(present) else 1.0
        return Numbers(self.name, float(filled.mean()), scale, median, self.codes, self.unit)


def features_of(
    source: DataTable, deployment: DataTable, label: np.ndarray, choices: Choices
) -> tuple[list[Feature], dict[str, str]]:
    """Those that the model reads, and why each of the other columns is left out."""
    columns = [column for name, column in source.columns.items() if name not in choices.unused]
    others = dict(zip(source.columns, deployment.find_each(list(source.columns)), strict=True))
    reasons = {column.name: _why_left_out(column, others[column.name], label, choices) for column in columns}
    left_out = {name: why for name, why in reasons.items() if why}
    for why in dict.fromkeys(left_out.values()):
        names = [name for name in left_out if left_out[name] == why]
        note(f"The columns {listed(names)} are left out, as {why}.")
    if left_out and choices.safeguards:
        note("To use a column that was left out, give `--data.keep '[NAME]'`.")
    columns = [column for column in columns if column.name not in left_out]
    if not columns:
        raise PMHError(
            f"{source.origin} has no column to learn from besides the label"
            + "".join(f"; {name!r} is left out, as {why}" for name, why in list(left_out.items())[:3])
            + ". Give columns of numbers, or name some in `--data.keep`."
        )
    missing = [column.name for column in columns if others[column.name] is None]
    if missing:
        raise PMHError(
            f"{deployment.origin} lacks the source's columns {listed(missing)}; it has {listed(deployment.columns)}. "
            f"Name them alike, or leave them out with `--data.ignore '[{missing[0]}]'`."
        )
    features = [_feature(source, deployment, column, choices) for column in columns]
    numbers = {f.name: [f.source, f.deployment] for f in features if f.names is None}
    require_no_likely_codes(numbers, choices)
    _note_what_was_read(features)
    return features, left_out


def codes_of(name: str, choices: Choices) -> list[float]:
    """The numbers that the user says stand for a missing value."""
    return [float(code) for code in choices.missing.get(name, []) if not isinstance(code, str)]


def require_no_likely_codes(columns: Mapping[str, list[np.ndarray]], choices: Choices) -> None:
    """Only the user knows whether such a number is a measurement. A zero so often is one that it is only named."""
    if not choices.safeguards:
        return
    unsettled = [name for name in columns if name not in choices.missing]
    found = {name: screening.likely_codes(np.concatenate(columns[name])) for name in unsettled}
    with_zeros = [name for name, codes in found.items() if 0 in codes]
    if with_zeros:
        note(
            f"The columns {listed(with_zeros)} have zeros far below their other values, which are read as zeros. If "
            "they stand for a missing value, give `--data.missing '{NAME: [0]}'`."
        )
    suspects = {name: [code for code in codes if code] for name, codes in found.items() if any(codes)}
    if suspects:
        named = listed(f"{code:.10g} in {name}" for name, codes in suspects.items() for code in codes)
        raise PMHError(
            f"These numbers lie far from the rest of their columns, as codes for a missing value do: {named}. If they "
            f"are such codes, give `--data.missing '{as_option(suspects, choices)}'`. For a column in which they are "
            "measurements, put `[]` there."
        )


def as_option(further: Mapping[str, Sequence[float | str]], choices: Choices) -> str:
    """The value of ``--data.missing``, with what it holds already."""
    return json.dumps({**choices.missing, **further}, ensure_ascii=False)


def _is_category(column: Column, choices: Choices) -> bool:
    return column.name in choices.categories or not column.holds_numbers


def _why_left_out(column: Column, other: Column | None, label: np.ndarray, choices: Choices) -> str | None:
    if column.name in choices.kept or column.name in choices.categories:
        return None
    why = screening.why_unusable(column)
    if why or not choices.safeguards:
        return why
    return screening.why_misleading(column, other, label, _is_category(column, choices))


def _feature(source: DataTable, deployment: DataTable, column: Column, choices: Choices) -> Feature:
    other = deployment.require("columns", column.name)
    if not _is_category(column, choices):
        advice = f", or read the column as categories with `--data.categories '[{column.name}]'`"
        codes = codes_of(column.name, choices)
        first = without_codes(source.numbers_of(column, advice), codes)
        second = without_codes(deployment.numbers_of(other, advice), codes)
        return Feature(column.name, first, second, None, codes, column.unit)
    first, own = column.names(by_value=not choices.safeguards)
    second, theirs = other.names(by_value=not choices.safeguards, known=own)
    in_source = places(theirs, own, case_sensitive=choices.case_sensitive)
    theirs = [name if place < 0 else own[place] for name, place in zip(theirs, in_source, strict=True)]
    keys = [(name if choices.case_sensitive else name.casefold()) or None for name in (*own, *theirs)]
    found, names = pd.factorize(np.array(keys, dtype=object))
    found = np.where(found < 0, np.nan, found)
    return Feature(column.name, found[first], found[len(own) + second], list(names), [])


def _note_what_was_read(features: list[Feature]) -> None:
    numbers = [feature for feature in features if feature.names is None]
    texts = [feature.name for feature in features if feature.names is not None]
    if texts:
        note(f"The columns {listed(texts)} are read as categories.")
    gaps_by_side = {
        "source": {feature.name: int(np.isnan(feature.source).sum()) for feature in numbers},
        "deployment": {feature.name: int(np.isnan(feature.deployment).sum()) for feature in numbers},
    }
    for side, gaps in gaps_by_side.items():
        holed = [name for name in gaps if gaps[name]]
        if holed:
            note(
                f"The {side} lacks values in the columns {listed(holed)}, {sum(gaps.values()):,} in "
                "all. Each is taken to be its column's median in the training rows."
            )
    apart = [feature.name for feature in numbers if _lie_apart(feature.source, feature.deployment)]
    if apart:
        note(
            f"In the columns {listed(apart)}, no value of the deployment lies within the source's range. Look for "
            "other units. If one only tells where or when a row was recorded, leave it out with `--data.ignore`."
        )


def _lie_apart(first: np.ndarray, second: np.ndarray) -> bool:
    """``fmin`` and ``fmax`` pass over NaN."""
    return bool(np.fmin.reduce(second) > np.fmax.reduce(first) or np.fmax.reduce(second) < np.fmin.reduce(first))
