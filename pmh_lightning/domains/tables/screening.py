"""Finds the columns that would wreck or fake a result, and the numbers that may stand for a missing value."""

import re

import numpy as np
import pandas as pd

from pmh_lightning.domains.names import heading_key, places
from pmh_lightning.domains.tables.cells import Column

MOST_CATEGORIES = 50
NUMBERS_ROWS = "they only number the rows"
IDENTIFIES = "they identify a row or its time, and do not describe it"
TOO_MANY_WORDS = "they hold text with too many different values to be categories"

_FEWEST_ROWS = 20
_FEW_VALUES = 10
_ROW_NUMBERS = r"(unnamed\d*|id|index|rowid)?"
_ID_WORDS = {"id", "uuid", "guid", "mrn"}
#: These may also end the name of a measurement, so they count only where no value repeats.
_LOOSE_ID_WORDS = {"key", "idx", "index", "no", "nr", "num", "number", "serial", "code"}
_TIME_WORDS = {"timestamp", "datetime", "date"}
_NINES = [sign * (10.0**digits - last) for sign in (1, -1) for digits in range(2, 10) for last in (1, 0.1)]


def why_unusable(column: Column) -> str | None:
    rows = int(column.is_present.sum())
    if not rows:
        return "they are empty in the source"
    if not column.holds_numbers:
        distinct = len({name.casefold() for name in column.names()[1]} - {""})
        return TOO_MANY_WORDS if distinct > min(MOST_CATEGORIES, rows / 2) else None
    values = column.numbers[column.is_present]
    is_named_so = re.fullmatch(_ROW_NUMBERS, heading_key(column.name)) and pd.Index(values).is_unique
    return NUMBERS_ROWS if (np.diff(values) == 1).all() or is_named_so else None


def why_misleading(source: Column, deployment: Column | None, label: np.ndarray, is_category: bool) -> str | None:
    """``label`` has a number for each row of the source, or NaN."""
    if is_category:
        codes, names = source.names()
        values = pd.factorize(np.array([name.casefold() for name in names], dtype=object))[0][codes].astype(float)
    else:
        values = source.numbers
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) < 2:
        return "they are the same in every row of the source"
    if not is_category and _identifies(source.name, values[~np.isnan(values)], distinct):
        return IDENTIFIES
    if _gives_away(values, len(distinct), label, is_category):
        return "they repeat the label"
    if deployment is None:
        return None
    if not deployment.is_present.any():
        return "they are empty in the deployment"
    if is_category:
        tells_side = bool((places(deployment.names()[1], names) < 0).all())
    else:
        there = np.unique(deployment.numbers[~np.isnan(deployment.numbers)])
        are_codes = max(len(distinct), len(there)) <= _FEW_VALUES and _are_whole(distinct) and _are_whole(there)
        tells_side = are_codes and len(there) > 0 and not np.isin(there, distinct).any()
    return "they only tell the deployment from the source" if tells_side else None


def is_named_as_id(name: str) -> bool:
    return _last_word(name) in _ID_WORDS


def likely_codes(values: np.ndarray) -> list[float]:
    """Nines, a zero or a lone negative number that lie far from all other ``values``, which are of both sides."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    is_nines = np.isin(distinct.astype(np.float32), np.array(_NINES, np.float32))
    rest = distinct[~is_nines]
    if len(rest) < 2:
        return []
    is_far = np.maximum(rest[0] - distinct, distinct - rest[-1]) > rest[-1] - rest[0]
    is_code = is_nines & is_far & ((counts > 1) | (np.abs(distinct) > 100))
    codes, rest, counts = distinct[is_code].tolist(), distinct[~is_code], counts[~is_code]
    if len(rest) > _FEW_VALUES and rest[0] <= 0 <= rest[1] and rest[0] % 1 == 0 and counts[0] > 1:
        spread = np.sqrt(np.cov(rest[1:], fweights=counts[1:]))
        if rest[1] - rest[0] > 2 * spread:
            codes.append(float(rest[0]))
    return codes


def _identifies(name: str, values: np.ndarray, distinct: np.ndarray) -> bool:
    word, are_whole = _last_word(name), _are_whole(distinct)
    if len(values) < _FEWEST_ROWS:
        return False
    if len(distinct) < len(values):
        has_many = len(distinct) > min(MOST_CATEGORIES, len(values) / 10)
        return has_many and (word in _TIME_WORDS or (are_whole and word in _ID_WORDS))
    steps = np.diff(values)
    is_sorted = bool((steps > 0).all() or (steps < 0).all())
    if not are_whole:
        return word in _TIME_WORDS or (is_sorted and word == "time")
    fills_a_range = distinct[-1] - distinct[0] + 1 == len(distinct)
    return is_sorted or fills_a_range or word in _ID_WORDS | _LOOSE_ID_WORDS | _TIME_WORDS


def _gives_away(values: np.ndarray, distinct: int, label: np.ndarray, is_category: bool) -> bool:
    """Whether it is the label in other units or, for classes, under other names."""
    is_known = ~np.isnan(values) & ~np.isnan(label)
    x, y = values[is_known], label[is_known]
    if len(x) < _FEWEST_ROWS or np.ptp(x) == 0 or np.ptp(y) == 0 or np.isinf(x).any():
        return False
    if distinct <= MOST_CATEGORIES and len(pd.unique(y)) == distinct == len(pd.unique(x + 1j * y)):
        return True
    return not is_category and bool(abs(np.corrcoef(x, y)[0, 1]) > 1 - 1e-9)


def _are_whole(values: np.ndarray) -> bool:
    return bool((values == np.round(values)).all())


def _last_word(name: str) -> str:
    return ["", *re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)][-1].lower()
