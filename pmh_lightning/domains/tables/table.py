"""A table whose columns are found by name."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from pmh_lightning.domains.limits import require_size
from pmh_lightning.domains.names import heading_key
from pmh_lightning.domains.tables.cells import Column, Decimal, first_unclear, has_commas, marks_shown
from pmh_lightning.errors import PMHError, choices_hint

_TOTAL = r"(?i)(grand )?(totals?|sum):?"


@dataclass(frozen=True)
class DataTable:
    """``origin`` names it in messages, and ``rows`` holds each row's number there."""

    origin: str
    rows: pd.Index
    columns: dict[str, Column]
    decimal: Decimal

    @staticmethod
    def of(
        origin: object,
        cells: pd.DataFrame,
        decimal: Decimal | None = None,
        usual: Decimal = ".",
        option: str = "--data.decimal",
    ) -> "DataTable":
        """Without ``decimal``, a column's mark is what its cells show, the other columns' or the ``usual`` one."""
        require_size(origin, *cells.shape)
        names = cells.columns.map(str)
        if names.has_duplicates:
            repeated = names[names.duplicated()][0]
            raise PMHError(f"{origin} has more than one column {repeated!r}. Remove or rename the others.")
        given = [column for _, column in cells.items()]
        marks = [decimal] * len(given) if decimal else _decimal_marks(origin, given, usual, option)
        columns = {name: Column.of(name, column, mark) for name, column, mark in zip(names, given, marks, strict=True)}
        return DataTable(str(origin), cells.index, columns, "," if "," in marks else ".")

    def __len__(self) -> int:
        return len(self.rows)

    def find(self, name: str | None) -> Column | None:
        """The column of that name or, if there is just one, of that name in another spelling."""
        if name is None or name in self.columns:
            return None if name is None else self.columns[name]
        alike = self._by_key.get(heading_key(name), [])
        return alike[0] if len(alike) == 1 else None

    def find_each(self, names: Sequence[str]) -> list[Column | None]:
        """As ``find``, but a column that several of the names find is only that of the name which it has exactly."""
        found = [self.find(name) for name in names]
        uses = Counter(column.name for column in found if column is not None)
        return [
            column if column is not None and (column.name == name or uses[column.name] == 1) else None
            for name, column in zip(names, found, strict=True)
        ]

    def require(self, argument: str, name: str) -> Column:
        found = self.find(name)
        if found is None:
            raise PMHError(f"`{argument}`: {self.origin} has no column {name!r}. {choices_hint(name, self.columns)}")
        return found

    def numbers_of(self, column: Column, advice: str = "") -> np.ndarray:
        """NaN where a value is missing. Anything else that is no finite number is refused."""
        is_bad = column.is_word | np.isinf(column.numbers)
        if is_bad.any():
            row = int(is_bad.argmax())
            raise PMHError(
                f"{self.origin}, row {self.rows[row]}: {column.name} is {str(column.cells.iloc[row])!r}, in a column "
                f"of numbers. Mend or empty that cell{advice}."
            )
        return column.numbers

    def take(self, rows: np.ndarray) -> "DataTable":
        return replace(self, rows=self.rows[rows], columns={name: c.take(rows) for name, c in self.columns.items()})

    def holds_no_data(self, of_numbers: Sequence[Column], lone_values: bool) -> np.ndarray:
        """For each row, whether it has only words in the columns ``of_numbers``, as units do, or is a closing total.

        With ``lone_values``, so does a row with one value and no number, such as a remark.
        """
        has_number, has_word = np.zeros(len(self), dtype=bool), np.zeros(len(self), dtype=bool)
        for column in of_numbers:
            has_number |= ~np.isnan(column.numbers)
            has_word |= column.is_word
        if lone_values:
            has_word |= sum(column.is_present.astype(int) for column in self.columns.values()) < 2
        is_stray = has_word & ~has_number & (len(of_numbers) > 1)
        is_stray[-1:] |= self._ends_in_a_total()
        return is_stray

    def _ends_in_a_total(self) -> bool:
        first = next((column for column in self.columns.values() if column.is_present[-1:].any()), None)
        if first is None or not re.fullmatch(_TOTAL, str(first.cells.iloc[-1]).strip()):
            return False
        return bool(first.cells.eq(first.cells.iloc[-1]).sum() == 1)

    @cached_property
    def _by_key(self) -> dict[str, list[Column]]:
        found: dict[str, list[Column]] = {}
        for name, column in self.columns.items():
            found.setdefault(heading_key(name), []).append(column)
        return found


def _decimal_marks(origin: object, columns: list[pd.Series], usual: Decimal, option: str) -> list[Decimal]:
    """One for each column. A number that could be read either way is refused unless the table shows which is meant."""
    if usual == "." and not any(map(has_commas, columns)):
        return ["."] * len(columns)
    by_column = [marks_shown(column) for column in columns]
    in_table: set[Decimal] = set().union(*by_column)
    marks: list[Decimal] = []
    for column, own in zip(columns, by_column, strict=True):
        shown = own or in_table
        if len(shown) == 1:
            marks += shown
            continue
        unclear = first_unclear(column, ".," if shown else "," if usual == "." else ".")
        if unclear is not None:
            raise PMHError(
                f"{origin}, row {unclear[0]}: {unclear[1]!r} could hold decimals or thousands. Say which mark stands "
                f"before decimals, with `{option} ,` or `{option} .`"
            )
        marks.append("," if own else usual)
    return marks
