"""A table from CSV, Parquet or NumPy, with each column as numbers or as text."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from pmh_tasks.common.tables import read_every_column

from pmh_lightning.errors import PMHError

Decimal = Literal[".", ","]

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-")
_TOTAL = r"(?i)(grand )?(totals?|sum):?"
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
#: With this mark between thousands, and the other before the decimals.
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:[{0} ']\d{{3}})+(?:[{1}]\d*)?"
_EITHER_WAY = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


def read_any_table(path: Path, some_columns: Sequence[str], decimal: Decimal | None) -> pd.DataFrame:
    """Missing values are NaN. The index is the row's number. A text file's header is known by ``some_columns``.

    A column in which any value is not a number holds text, in which its numbers are spelt as Python reads them.
    ``attrs["left_out"]`` lists any rows that held no data.
    """
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEETS:
        raise PMHError(f"{path} is a spreadsheet. Save it as 'CSV UTF-8', and give that file.")
    if suffix in (".parquet", ".pq", ".npy", ".npz"):
        table = _read_binary(path, suffix)
        table.columns, table.index = table.columns.map(str), pd.RangeIndex(1, len(table) + 1)
    else:
        table = read_every_column(path, some_columns)
    if repeated := table.columns[table.columns.duplicated()].tolist():
        raise PMHError(f"{path} has more than one column {repeated[0]!r}. Remove or rename the others.")
    if table.empty:
        raise PMHError(f"{path} has no rows. Give a table that has some.")
    texts = {name: _as_text(column) for name, column in table.items() if column.dtype.kind not in "iuf"}
    mark = decimal or _decimal_mark(path, texts)
    columns = {name: _typed(texts[name], mark) if name in texts else table[name].astype(float) for name in table}
    table = pd.DataFrame(columns)
    if not len(stray := _rows_without_data(table)):
        return table
    table = table.drop(stray).apply(lambda column: column if column.dtype.kind == "f" else _typed(column, "."))
    table.attrs["left_out"] = stray.tolist()
    return table


def holds_numbers(column: pd.Series) -> bool:
    """Mostly, so that one mistyped value is reported, and does not turn the column into categories."""
    return pd.to_numeric(column, errors="coerce").notna().sum() > column.notna().sum() / 2


def _rows_without_data(table: pd.DataFrame) -> pd.Index:
    """Units where the numbers should be, a lone remark, and a total at the end."""
    cells = table.loc[:, table.apply(holds_numbers)]
    has_no_number = cells.apply(pd.to_numeric, errors="coerce").isna().all(axis=1) & (cells.shape[1] > 1)
    is_stray = has_no_number & (cells.notna().any(axis=1) | (table.notna().sum(axis=1) < 2))
    is_stray.iloc[-1] |= any(re.fullmatch(_TOTAL, str(cell)) for cell in table.iloc[-1].dropna()[:1]) and (
        table.iloc[:, 0].eq(table.iloc[-1, 0]).sum() <= 1
    )
    return table.index[is_stray]


def _read_binary(path: Path, suffix: str) -> pd.DataFrame:
    try:
        if suffix in (".parquet", ".pq"):
            return pd.read_parquet(path)
        content = np.load(path, allow_pickle=False)
        if suffix == ".npy":
            return pd.DataFrame(content if content.dtype.names else content.reshape(len(content), -1))
        return pd.concat([_columns_of(name, array) for name, array in content.items()], axis=1, join="outer")
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise PMHError(f"{path} is not a whole {suffix} file of numbers and text ({error}). Save it again.") from error


def _columns_of(name: str, array: np.ndarray) -> pd.DataFrame:
    flat = array.reshape(len(array), -1)
    return pd.DataFrame(flat, columns=[name] if flat.shape[1] == 1 else [f"{name}[{i}]" for i in range(flat.shape[1])])


def _as_text(column: pd.Series) -> pd.Series:
    text = column.astype("string").str.strip().str.normalize("NFKC")
    is_missing = text.str.casefold().isin(MISSING)
    return text.mask(is_missing & text.ne("-") if text.eq("+").any() else is_missing)  # beside +, a - is a value


def _decimal_mark(path: Path, texts: dict[str, pd.Series]) -> Decimal:
    """One for the whole file, since a column of values like 1,234 could be read either way."""
    cells = pd.concat([column.dropna().drop_duplicates() for column in texts.values()] or [pd.Series([], dtype=str)])
    unsure = cells.str.fullmatch(_EITHER_WAY)
    counts = {
        mark: int(cells[~unsure].str.fullmatch(rf"[+-]?[\d{other} ]*[{mark}]\d+(?:[eE][+-]?\d+)?").sum())
        for mark, other in ((".", ","), (",", "."))
    }
    if not any(counts.values()) and len(with_comma := cells[unsure & cells.str.contains(",")]):
        raise PMHError(
            f"{path}, row {with_comma.index[0]}: {with_comma.iloc[0]!r} could hold decimals or thousands. Say which "
            "mark stands before decimals, as --data.decimal , or --data.decimal ."
        )
    return "," if counts[","] > counts["."] else "."


def _typed(text: pd.Series, mark: Decimal) -> pd.Series:
    other = "," if mark == "." else "."
    plain = text.str.replace("−", "-")
    is_grouped = plain.str.fullmatch(re.compile(_GROUPED.format(other, mark))).fillna(False)
    plain = plain.mask(is_grouped, plain.str.replace(f"[{other} ']", "", regex=True)).str.replace(mark, ".")
    numbers = pd.to_numeric(plain, errors="coerce").astype(float)
    return numbers if (numbers.notna() | text.isna()).all() else text.mask(numbers.notna(), plain)
