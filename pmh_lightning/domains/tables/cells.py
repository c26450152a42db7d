"""What a column's cells say, as numbers and as names."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from pmh_lightning.domains.names import NUMBER, TRUTH_VALUES

Decimal = Literal[".", ","]

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-")
#: With the first mark between thousands, and the second before the decimals.
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:[{0} ']\d{{3}})+(?:[{1}]\d*)?"
_EITHER_WAY = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
#: A number with a currency before it, or with a sign or a spaced word after it.
_WITH_UNIT = r"^([$€£¥]?) ?([+\-−]?\d(?:[\d.,' ]*\d)?)( ?[%$€£¥]| ?°[CF]?| [^\d\s]\S*|)$"


@dataclass(frozen=True)
class Column:
    """The ``cells`` as they were given, and their ``numbers``, which are NaN where a cell is missing or is a word.

    The ``unit`` is what every number was written with, such as kg or %.
    """

    name: str
    cells: pd.Series
    numbers: np.ndarray
    is_word: np.ndarray
    decimal: Decimal
    unit: str = ""

    @staticmethod
    def of(name: str, cells: pd.Series, decimal: Decimal) -> "Column":
        """``decimal`` is the mark of the cells that are text. A stored number is taken as it is."""
        no_words = np.zeros(len(cells), dtype=bool)
        if _are_stored_numbers(cells):
            return Column(name, cells, cells.to_numpy(dtype=float, na_value=np.nan), no_words, ".")
        numbers = _plain_numbers(cells) if decimal == "." else None
        if numbers is not None:
            return Column(name, cells, numbers, no_words, decimal)
        codes, texts = _distinct(cells, decimal)
        bare, unit = _without_unit(texts)
        values = _as_numbers(_respelt(bare, decimal))
        truths = texts.str.lower().map(TRUTH_VALUES).to_numpy(dtype=float, na_value=np.nan)
        is_missing = _are_missing(texts)
        if (is_missing | np.isin(values, (0, 1)) | np.isin(truths, (0, 1))).all():
            values = np.fmax(values, truths)
        return Column(name, cells, values[codes], (np.isnan(values) & ~is_missing)[codes], decimal, unit)

    @property
    def is_present(self) -> np.ndarray:
        return self.is_word | ~np.isnan(self.numbers)

    @property
    def holds_numbers(self) -> bool:
        """Mostly, so that one mistyped value is reported, and does not turn the column into categories."""
        return bool((~np.isnan(self.numbers)).sum() > self.is_word.sum())

    def take(self, rows: np.ndarray) -> "Column":
        return replace(self, cells=self.cells.iloc[rows], numbers=self.numbers[rows], is_word=self.is_word[rows])

    def names(self, *, by_value: bool = False, known: Collection[str] | None = None) -> tuple[np.ndarray, list[str]]:
        """For each row, its place in a list of names, in which a missing value's is empty.

        A number keeps its spelling, so that 3.1 and 3.10 differ, unless they are named ``by_value``. 1.0 is always 1.
        A word that usually stands for a missing value is a name if it is among the ``known`` ones. By default,
        only a minus is, in a column that has a plus.
        """
        codes, texts = _distinct(self.cells, self.decimal)
        spelt = _respelt(texts, self.decimal)
        values = pd.Series(_as_numbers(spelt))
        as_numbers = values.map("{:.15g}".format) if by_value else spelt.str.replace(r"\.0$", "", regex=True)
        names = texts.mask(values.notna(), as_numbers).mask(_are_missing(texts, known), "")
        return codes, names.tolist()

    def name_of_each_row(self, *, by_value: bool = False, known: Collection[str] | None = None) -> list[str]:
        codes, names = self.names(by_value=by_value, known=known)
        return np.array(names, dtype=object)[codes].tolist()

    def words_for_missing(self) -> list[str]:
        """Those that its cells hold, as they spell them. An empty cell and a spreadsheet's error are never values."""
        texts = _distinct(self.cells, self.decimal)[1]
        return sorted(text for text in set(texts[_are_missing(texts)]) if text.lower() not in ("", "#n/a"))


def marks_shown(cells: pd.Series) -> set[Decimal]:
    """Each mark that some cell of text can only have before decimals."""
    texts = _texts_that_need_a_mark(cells)
    is_clear = ~texts.str.fullmatch(_EITHER_WAY)
    shown: set[Decimal] = set()
    if (is_clear & texts.str.fullmatch(r"[+-]?[\d, ']*\.\d+(?:[eE][+-]?\d+)?")).any():
        shown.add(".")
    if (is_clear & texts.str.fullmatch(r"[+-]?[\d. ']*,\d+(?:[eE][+-]?\d+)?")).any():
        shown.add(",")
    return shown


def first_unclear(cells: pd.Series, marks: str) -> tuple[object, str] | None:
    """The row and the text of a cell in which one of the ``marks`` could stand before decimals or between thousands."""
    texts = _texts_that_need_a_mark(cells)
    unclear = texts[texts.str.fullmatch(_EITHER_WAY) & texts.str.contains(f"[{marks}]")]
    return (unclear.index[0], unclear.iloc[0]) if len(unclear) else None


def has_commas(cells: pd.Series) -> bool:
    if _are_stored_numbers(cells) or _plain_numbers(cells) is not None:
        return False
    return bool(_texts_that_need_a_mark(cells).str.contains(",", regex=False).any())


def _are_stored_numbers(cells: pd.Series) -> bool:
    return cells.dtype.kind in "iuf"


def _texts_that_need_a_mark(cells: pd.Series) -> pd.Series:
    """The distinct cells that are text, each under the first row that has it."""
    if _are_stored_numbers(cells):
        cells = cells.iloc[:0]
    elif cells.dtype == object:
        cells = cells[np.array([isinstance(cell, str) for cell in cells], dtype=bool)]
    return _without_unit(_tidied(cells.drop_duplicates()))[0].str.replace("−", "-", regex=False)


def _without_unit(texts: pd.Series) -> tuple[pd.Series, str]:
    """The texts as they are, unless each is a number with one and the same unit."""
    is_present = ~_are_missing(texts)
    first = re.match(_WITH_UNIT, texts[is_present].iloc[0]) if is_present.any() else None
    if first is None or not (first[1] or first[3]):
        return texts, ""
    parts, unit = texts.str.extract(_WITH_UNIT), first[1] + first[3].strip()
    if not (parts[0] + parts[2].str.strip())[is_present].eq(unit).fillna(False).all():
        return texts, ""
    return parts[1].fillna(""), unit


def _plain_numbers(cells: pd.Series) -> np.ndarray | None:
    """The usual column of text, in which every cell is a number as Python writes it, is read at once."""
    try:
        text = pa.array(cells.array, from_pandas=True)
        return np.array(text.cast(pa.float64())) if text.type in (pa.string(), pa.large_string()) else None
    except pa.ArrowException:
        return None


def _distinct(cells: pd.Series, mark: Decimal) -> tuple[np.ndarray, pd.Series]:
    """For each row, its place among the distinct cells, which are given as tidy text."""
    if cells.dtype == object:
        cells = cells.map(lambda cell: _as_text(cell, mark), na_action="ignore")
    codes, found = pd.factorize(cells if _are_stored_numbers(cells) else cells.astype("string"), use_na_sentinel=False)
    return codes, _tidied(pd.Series(found))


def _as_text(cell: object, mark: Decimal) -> str:
    """A stored number among cells of text gets their mark, so that it is read back as it was."""
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return str(cell).replace(".", mark) if isinstance(cell, Real) else str(cell)


def _tidied(cells: pd.Series) -> pd.Series:
    texts = cells.astype("string[pyarrow]").fillna("").str.strip()
    return texts.str.normalize("NFKC") if texts.str.contains(r"[^\x00-\x7f]").any() else texts


def _are_missing(texts: pd.Series, known: Collection[str] | None = None) -> np.ndarray:
    if known is None:
        known = ["-"] if texts.eq("+").any() else []
    values = {name.lower() for name in known if name}
    return texts.str.lower().isin([word for word in MISSING if word not in values]).to_numpy(dtype=bool)


def _respelt(texts: pd.Series, mark: Decimal) -> pd.Series:
    """With its numbers as Python reads them.

    pandas' ``thousands`` would drop that mark wherever it stands, and so read 2.5 among decimal commas as 25.
    """
    other = "," if mark == "." else "."
    plain = texts.str.replace("−", "-", regex=False)
    is_grouped = plain.str.fullmatch(_GROUPED.format(re.escape(other), mark))
    if is_grouped.any():
        plain = plain.mask(is_grouped, plain.str.replace(f"[{other} ']", "", regex=True))
    return plain.str.replace(mark, ".", regex=False)


def _as_numbers(texts: pd.Series) -> np.ndarray:
    """By the parser of ``_plain_numbers``, so that a cell's value does not depend on the other cells."""
    return np.array(pa.array(texts.where(texts.str.fullmatch(NUMBER)), pa.large_string()).cast(pa.float64()))
