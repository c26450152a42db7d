"""Delimited tables, as publishers ship them and as spreadsheets save them again."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pmh_lightning._inputs.limits import require_size
from pmh_lightning.errors import PMHError

_SEPARATORS = "\t,;|"
MOST_LINES_ABOVE_HEADER = 50
_MOST_COLUMNS_NAMED = 20
_WIDE = 100


def read_table(path: Path, columns: Sequence[str], optional: Sequence[str] = (), quoted: bool = True) -> pd.DataFrame:
    """The named columns as stripped text, without empty rows, indexed by the row's number in the file (from 1).

    The header is the first line that names all of ``columns``, whatever their letter case, spaces and punctuation.
    It also settles the separator.

    Args:
        path: A UTF-8 file.
        columns: Those that must be there. The result spells them as given here.
        optional: Those that are returned only if they are there.
        quoted: False where a quotation mark is an ordinary character, as in GLUE's files. A table whose header has
            another separator than a tab, or is quoted itself, was saved by a program that quotes, and is read so.
    """
    cells = _read_cells(path, columns, len(columns), quoted)
    header = [name_key(name) for name in cells.columns]
    wanted = [name for name in (*columns, *optional) if name_key(name) in header]
    if repeated := [name for name in wanted if header.count(name_key(name)) > 1]:
        raise PMHError(f"{path} has more than one column {repeated[0]!r}. Remove or rename the others.")
    return cells.iloc[:, [header.index(name_key(name)) for name in wanted]].set_axis(wanted, axis=1)


def read_every_column(path: Path, some_columns: Sequence[str]) -> pd.DataFrame:
    """As ``read_table``, under the first line that names half of ``some_columns``."""
    return _read_cells(path, some_columns, max(len(some_columns) // 2, 1), quoted=True)


def _read_cells(path: Path, columns: Sequence[str], needed: int, quoted: bool) -> pd.DataFrame:
    lines = read_text(path).split("\n")
    start, separator, header = _find_header(path, lines, columns, needed)
    require_size(path, len(lines) - start - 1 - (lines[-1] == ""), len(header))
    is_quoted = quoted or separator != "\t" or '"' in lines[start]
    try:
        cells = pd.read_csv(
            io.BytesIO("\n".join(lines[start:]).encode()),
            sep=separator,
            names=range(max(line.count(separator) for line in lines[start:]) + 1),
            dtype=str,
            low_memory=len(header)
            < _WIDE,  # it reads a wide table a few rows at a time, and joins each column's pieces
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        )
    except pd.errors.ParserError as error:
        raise PMHError(f"{path} is not a whole table ({error}). Look for an unclosed quotation mark.") from error
    # Each operation on a whole table of text costs a pass over its columns, so there are few of them.
    rows, stripped = cells.index + start + 1, [column.str.strip().array for _, column in cells.items()]
    is_filled = np.array([column != "" for column in stripped], dtype=bool)
    is_filled[:, 0] = False  # the header
    if (overflows := is_filled[len(header) :].any(axis=0)).any():
        raise PMHError(
            f"{path}, row {rows[overflows.argmax()]}: there are more values than the header's {len(header)}. "
            f"Look for a stray {separator!r}."
        )
    kept = np.flatnonzero(is_filled.any(axis=0))
    cells = pd.DataFrame({place: stripped[place].take(kept) for place in range(len(header))}, rows[kept], copy=False)
    cells.columns = header
    return cells


def require_values(path: Path, column: pd.Series, is_valid: pd.Series, expected: str) -> None:
    """Names the first row of a column of ``read_table`` whose value is not valid."""
    if not is_valid.all():
        row = is_valid.idxmin()
        raise PMHError(f"{path}, row {row}: {column.name} is {column[row]!r}, but it must be {expected}.")


def read_text(path: Path) -> str:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            return str(file.read())
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise PMHError(f"{path} is not a whole gzip file ({error}). Copy it again.") from error
    except UnicodeDecodeError as error:
        raise PMHError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8').") from error


def name_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def is_header(names: Sequence[str], columns: Sequence[str], needed: int) -> bool:
    keys = set(map(name_key, names))
    return sum(name_key(name) in keys for name in columns) >= needed


def _find_header(path: Path, lines: list[str], columns: Sequence[str], needed: int) -> tuple[int, str, list[str]]:
    """Its line's index, its separator, and its names."""
    for index, line in enumerate(lines[:MOST_LINES_ABOVE_HEADER]):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            try:
                names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            except csv.Error:  # with another separator than its own, a wide table's line is one overlong name
                continue
            if is_header(names, columns, needed):
                return index, separator, [name.strip() for name in names]
    first = next((line for line in lines if line.strip()), None)
    found = "It is empty." if first is None else f"It starts with {first[:120]!r}."
    named = ", ".join(map(repr, columns[:_MOST_COLUMNS_NAMED])) + ", ..." * (len(columns) > _MOST_COLUMNS_NAMED)
    raise PMHError(f"{path} needs a header that names {named}, separated by tabs, commas, semicolons or bars. {found}")
