"""What a column's cells say, as numbers and as names."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

Decimal = Literal[".", ","]

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-")
#: With the first mark between thousands, and the second before the decimals.
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:[{0} ']\d{{3}})+(?:[{1}]\d*)?"
_EITHER_WAY = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


@dataclass(frozen=True)
class Column:
    """The ``cells`` as they were given, and their ``numbers``, which are NaN where a cell is missing or is a word."""

    name: str
    cells: pd.Series
    numbers: np.ndarray
    is_word: np.ndarray
    decimal: Decimal

    @staticmethod
    def of(name: str, cells: pd.Series, decimal: Decimal) -> "Column":
        no_words = np.zeros(len(cells), dtype=bool)
        if cells.dtype.kind in "iuf":
            return Column(name, cells, cells.to_numpy(dtype=float, na_value=np.nan), no_words, decimal)
        if decimal == "." and (numbers := _plain_numbers(cells)) is not None:
            return Column(name, cells, numbers, no_words, decimal)
        codes, texts = _distinct(cells)
        values = _as_numbers(_respelt(texts, decimal))
        is_word = np.isnan(values) & ~_are_missing(texts)
        return Column(name, cells, values[codes], is_word[codes], decimal)

    @property
    def is_present(self) -> np.ndarray:
        return self.is_word | ~np.isnan(self.numbers)

    @property
    def holds_numbers(self) -> bool:
        """Mostly, so that one mistyped value is reported, and does not turn the column into categories."""
        return bool((~np.isnan(self.numbers)).sum() > self.is_word.sum())

    def take(self, rows: np.ndarray) -> "Column":
        return Column(self.name, self.cells.iloc[rows], self.numbers[rows], self.is_word[rows], self.decimal)

    def names(self, *, by_value: bool = False, keeps_minus: bool | None = None) -> tuple[np.ndarray, list[str]]:
        """For each row, its place in a list of names, in which a missing value's is empty.

        A number keeps its spelling, so that 3.1 and 3.10 differ, unless they are named ``by_value``. 1.0 is always 1.
        ``keeps_minus`` says whether a lone minus is a value. By default, it is one in a column that has a plus.
        """
        codes, texts = _distinct(self.cells)
        spelt = _respelt(texts, self.decimal)
        values = pd.Series(_as_numbers(spelt))
        as_numbers = values.map("{:.15g}".format) if by_value else spelt.str.replace(r"\.0$", "", regex=True)
        names = texts.mask(values.notna(), as_numbers).mask(_are_missing(texts, keeps_minus), "")
        return codes, names.tolist()


def decimal_mark(columns: Iterable[pd.Series], usual: Decimal) -> Decimal | None:
    """The decimal mark of a whole file, since 1,234 could be read either way. None if nothing shows it."""
    texts = [column for column in columns if column.dtype.kind not in "iuf"]
    if not any(_plain_numbers(column) is None and _has_comma(column) for column in texts):
        return "." if usual == "." or any(_shown(column, ".", ",") for column in texts) else None
    points, commas = (sum(_shown(column, *marks) for column in texts) for marks in (".,", ",."))
    return "," if commas > points else "." if points else None


def first_unclear(columns: Iterable[pd.Series], mark: Decimal) -> tuple[object, str] | None:
    """The row and the text of a cell in which ``mark`` could stand before decimals or between thousands."""
    for column in columns:
        if column.dtype.kind not in "iuf" and (mark == "." or _plain_numbers(column) is None):
            codes, texts = _distinct(column)
            if (is_unclear := (texts.str.fullmatch(_EITHER_WAY) & texts.str.contains(mark, regex=False))).any():
                row = int(is_unclear.to_numpy(dtype=bool)[codes].argmax())
                return column.index[row], texts[codes[row]]
    return None


def places(names: Sequence[str], known: Sequence[str], *, case_sensitive: bool = False) -> np.ndarray:
    """Of each name among the ``known`` ones, or -1. Failing its spelling, a number finds the only one of its value."""
    key = str if case_sensitive else str.casefold
    by_spelling = {key(name): place for place, name in enumerate(known)}
    values = pd.Series(_as_numbers(pd.Series(known, dtype="string"))).dropna().drop_duplicates(keep=False)
    by_value = dict(zip(values, values.index, strict=True))
    given = zip(names, _as_numbers(pd.Series(names, dtype="string")), strict=True)
    return np.array([by_spelling.get(key(name), by_value.get(value, -1)) for name, value in given], dtype=np.int64)


def _plain_numbers(cells: pd.Series) -> np.ndarray | None:
    """The usual column of text, in which every cell is a number as Python writes it, is read at once."""
    try:
        text = pa.array(cells.array, from_pandas=True)
        return np.array(text.cast(pa.float64())) if text.type in (pa.string(), pa.large_string()) else None
    except pa.ArrowException:
        return None


def _distinct(cells: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """For each row, its place among the distinct cells, which are given as tidy text."""
    codes, found = pd.factorize(cells if cells.dtype.kind in "iuf" else cells.astype("string"), use_na_sentinel=False)
    texts = pd.Series(found).astype("string[pyarrow]").fillna("").str.strip()
    return codes, texts.str.normalize("NFKC") if texts.str.contains(r"[^\x00-\x7f]").any() else texts


def _has_comma(cells: pd.Series) -> bool:
    return bool(cells.astype("string[pyarrow]").str.contains(",", regex=False).any())


def _shown(cells: pd.Series, mark: str, other: str) -> int:
    """In how many distinct cells ``mark`` can only stand before decimals."""
    texts = _distinct(cells)[1]
    has_decimals = texts.str.fullmatch(rf"[+-]?[\d{other} ]*[{mark}]\d+(?:[eE][+-]?\d+)?")
    return int((has_decimals & ~texts.str.fullmatch(_EITHER_WAY)).sum())


def _are_missing(texts: pd.Series, keeps_minus: bool | None = None) -> np.ndarray:
    keeps_minus = texts.eq("+").any() if keeps_minus is None else keeps_minus
    return texts.str.lower().isin([word for word in MISSING if word != "-" or not keeps_minus]).to_numpy(dtype=bool)


def _respelt(texts: pd.Series, mark: Decimal) -> pd.Series:
    """With its numbers as Python reads them."""
    other = "," if mark == "." else "."
    plain = texts.str.replace("−", "-", regex=False)
    is_grouped = plain.str.fullmatch(_GROUPED.format(re.escape(other), mark))
    if is_grouped.any():
        plain = plain.mask(is_grouped, plain.str.replace(f"[{other} ']", "", regex=True))
    return plain.str.replace(mark, ".", regex=False)


def _as_numbers(texts: pd.Series) -> np.ndarray:
    """By the parser of ``_plain_numbers``, so that a cell's value does not depend on the other cells."""
    is_number = texts.str.fullmatch(r"(?i)[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)")
    return np.array(pa.array(texts.where(is_number), pa.large_string()).cast(pa.float64()))
