"""Delimited tables, as publishers ship them and as spreadsheets save them again."""

import csv
import gzip
import io
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from bs4 import UnicodeDammit

from pmh_lightning.domains import limits
from pmh_lightning.domains.names import heading_key
from pmh_lightning.errors import PMHError

__all__ = ["read_table", "read_text", "require_values"]

MOST_LINES_ABOVE_HEADER = 50
_SEPARATORS = "\t,;|"
_BYTES_AT_ONCE = 2**24
_MOST_COLUMNS_NAMED = 20
#: pandas reads a table a few rows at a time and joins each column's pieces, which is slow beyond this many columns.
_WIDE = 100


def read_table(path: Path, columns: Sequence[str], optional: Sequence[str] = (), quoted: bool = True) -> pd.DataFrame:
    """Read some columns of a delimited table.

    The header is the first line that names all of ``columns``, whatever their letter case, spaces and punctuation.
    It also settles the separator.

    Args:
        path: The text file, which may be gzipped.
        columns: The columns that must be there. The result spells them as given here.
        optional: The columns that are returned only if they are there.
        quoted: False where a quotation mark is an ordinary character, as in GLUE's files. A table whose header has
            another separator than a tab, or is quoted itself, was saved by a program that quotes, and is read so.

    Returns:
        The cells as stripped text, without empty rows, indexed by the row's number in the file (from 1).

    Raises:
        PMHError: If the header is not found or repeats a name, or if a row has too many values.

    Example:
        >>> import tempfile
        >>> path = Path(tempfile.mkdtemp(), "pets.csv")
        >>> _ = path.write_text("Our pets\\nName;Age\\nRex;3\\n")
        >>> read_table(path, ["name"])["name"].to_dict()
        {3: 'Rex'}
    """
    lines = _lines(path)
    header = _find_header(path, lines, columns, len(columns))
    is_quoted = quoted or header.separator != "\t" or '"' in lines[header.end - 1]
    cells = _cells(path, lines, header, is_quoted)
    keys = [heading_key(name) for name in cells.columns]
    wanted = [name for name in (*columns, *optional) if heading_key(name) in keys]
    for name in wanted:
        if keys.count(heading_key(name)) > 1:
            raise PMHError(f"{path} has more than one column {name!r}. Remove or rename the others.")
    is_filled = (cells != "").any(axis=1).to_numpy()
    return cells.iloc[is_filled, [keys.index(heading_key(name)) for name in wanted]].set_axis(wanted, axis=1)


def read_every_column(path: Path, some_columns: Sequence[str]) -> pd.DataFrame:
    """The cells under the first line that names half of ``some_columns``. Empty rows stay, except at the end."""
    lines = _lines(path)
    header = _find_header(path, lines, some_columns, max(len(some_columns) // 2, 1))
    _quote_stray_marks(path, lines, header)
    return _cells(path, lines, header, is_quoted=True)


def require_values(path: Path, column: pd.Series, is_valid: pd.Series, expected: str) -> None:
    """Refuse a column of ``read_table`` that has a value which is not valid.

    Args:
        path: The file that the column is from.
        column: The cells of the column.
        is_valid: Whether each cell is valid.
        expected: What a cell must be, in words.

    Raises:
        PMHError: If a cell is not valid. It names the first such row.

    Example:
        >>> ages = pd.Series(["3", "5"], name="age")
        >>> require_values(Path("pets.csv"), ages, ages.str.isdigit(), "a whole number")
    """
    if not is_valid.all():
        row = is_valid.idxmin()
        raise PMHError(f"{path}, row {row}: {column.name} is {column[row]!r}, but it must be {expected}.")


def read_text(path: Path) -> str:
    """Read a text file in UTF-8, UTF-16 or the Western code page of Windows.

    Args:
        path: The file, which may be gzipped.

    Returns:
        Its text, in which every line ends in a line feed alone.

    Raises:
        PMHError: If it is a damaged gzip file.

    Example:
        >>> import tempfile
        >>> path = Path(tempfile.mkdtemp(), "unit.txt")
        >>> _ = path.write_bytes("Temperature in °C".encode("cp1252"))
        >>> read_text(path)
        'Temperature in °C'
    """
    # It tries them in order. charset_normalizer guesses from the words, and takes some tables in UTF-8 for another.
    text = UnicodeDammit(b"".join(_chunks(path)), user_encodings=["utf-8", "cp1252"]).unicode_markup
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def is_header(names: Sequence[str], columns: Sequence[str], needed: int) -> bool:
    keys = set(map(heading_key, names))
    return len(keys) >= needed and sum(heading_key(name) in keys for name in columns) >= needed


@dataclass(frozen=True)
class _Header:
    """``row`` is its number in the file, and ``end`` is the index of the line after it."""

    names: list[str]
    separator: str
    row: int
    end: int


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield from iter(lambda: file.read(_BYTES_AT_ONCE), b"")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise PMHError(f"{path} is not a whole gzip file ({error}). Copy it again.") from error


def _lines(path: Path) -> list[str]:
    """The separators are counted first, so that a table past the limit is never held in memory."""
    counts: Counter[str] = Counter()
    for chunk in _chunks(path):
        counts.update({mark: chunk.count(mark.encode()) for mark in f"\n{_SEPARATORS}"})
        limits.require_cells(path, counts["\n"] + max(counts[mark] for mark in _SEPARATORS))
    return read_text(path).rstrip("\n").split("\n")


def _record(lines: list[str], start: int, separator: str) -> tuple[list[str], int]:
    """The cells of the row that starts on a line, and how many lines it has, since a quoted cell may hold breaks."""
    following = (lines[index] + "\n" for index in range(start, len(lines)))
    reader = csv.reader(following, delimiter=separator, skipinitialspace=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:  # with another separator than its own, a wide table's line is one overlong cell
        return [], reader.line_num


def _find_header(path: Path, lines: list[str], columns: Sequence[str], needed: int) -> _Header:
    for index, line in enumerate(lines[:MOST_LINES_ABOVE_HEADER]):
        # R parts its quoted names by spaces.
        separators = _SEPARATORS + (" " if line.startswith('"') and '" "' in line else "")
        for separator in sorted(separators, key=line.count, reverse=True):
            names, length = _record(lines, index, separator)
            if is_header(names, columns, needed):
                return _Header([name.strip() for name in names], separator, index + 1, index + length)
    first = next((line for line in lines if line.strip()), None)
    found = "It is empty." if first is None else f"It starts with {first[:120]!r}."
    named = ", ".join(map(repr, columns[:_MOST_COLUMNS_NAMED])) + (", ..." if columns[_MOST_COLUMNS_NAMED:] else "")
    raise PMHError(f"{path} needs a header that names {named}, separated by tabs, commas, semicolons or bars. {found}")


def _quote_stray_marks(path: Path, lines: list[str], header: _Header) -> None:
    """A mark that is not closed on its line is text if that line is a whole row without it, and the next is one too."""

    def read_alone(line: str) -> list[str]:
        cells, length = _record([line, ""], 0, header.separator)
        if length == 1:
            return cells
        return [*cells[:-1], *f'"{cells[-1].rstrip()}'.split(header.separator)]

    width, end = len(header.names), header.end
    for index in range(header.end, len(lines)):
        if index < end or lines[index].count('"') % 2 == 0:
            continue
        own = read_alone(lines[index])
        following = next((lines[later] for later in range(index + 1, len(lines)) if lines[later]), None)
        if len(own) >= width and (following is None or len(read_alone(following)) >= width):
            lines[index] = header.separator.join('"' + cell.replace('"', '""') + '"' for cell in own)
        else:
            end = index + _record(lines, index, header.separator)[1]
            _require_no_rows_inside(path, lines, index, end, header)


def _require_no_rows_inside(path: Path, lines: list[str], start: int, end: int, header: _Header) -> None:
    width = len(header.names)
    if width > 2 and any(line.count(header.separator) == width - 1 for line in lines[start + 1 : end - 1]):
        raise PMHError(
            f"{path}, line {start + 1}: a quotation mark opens here and runs over other rows, to line {end}. Close or "
            "remove it."
        )


def _cells(path: Path, lines: list[str], header: _Header, is_quoted: bool) -> pd.DataFrame:
    names, body = header.names, lines[header.end :]
    most = max([len(names), *(line.count(header.separator) + 1 for line in body)])
    limits.require_size(path, len(body), len(names))
    limits.require_cells(path, len(body) * most)
    try:
        cells = pd.read_csv(
            io.BytesIO("\n".join([header.separator.join("x" * most), *body]).encode()),
            sep=header.separator,
            names=range(most),
            header=0,
            dtype=str,
            low_memory=most < _WIDE,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        )
    except pd.errors.ParserError as error:
        raise PMHError(f"{path} is not a whole table ({error}). Look for an unclosed quotation mark.") from error
    # Each operation on a whole table of text costs a pass over its columns, so there are few of them.
    stripped = [column.str.strip().array for _, column in cells.items()]
    is_filled = np.array([column != "" for column in stripped], dtype=bool)
    if is_filled[len(names) :].any() and _has_row_names(body, header, stripped[0]):
        names = ["", *names]
    overflows = is_filled[len(names) :].any(axis=0)
    if overflows.any():
        raise PMHError(
            f"{path}, row {header.row + 1 + overflows.argmax()}: there are more values than the header's {len(names)}. "
            f"Look for a stray {header.separator!r}."
        )
    length = int(np.flatnonzero(is_filled.any(axis=0)).max(initial=-1)) + 1
    rows = pd.RangeIndex(header.row + 1, header.row + 1 + length)
    cells = pd.DataFrame({place: stripped[place][:length] for place in range(len(names))}, rows, copy=False)
    cells.columns = names
    return cells


def _has_row_names(body: list[str], header: _Header, first_cells: Sequence[str]) -> bool:
    """R starts each row with its name, which has no heading. Unquoted decimal commas must not pass for that."""
    rows = [line for line in body if line]
    if any(len(_record([line], 0, header.separator)[0]) != len(header.names) + 1 for line in rows):
        return False
    may_be_decimals = header.separator == "," and not any(line.startswith('"') or "." in line for line in rows)
    return len(set(first_cells) - {""}) == len(rows) and not may_be_decimals
