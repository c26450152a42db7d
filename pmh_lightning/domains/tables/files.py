"""A table's cells from each kind of file. A new format is one reader here, and its suffix in ``_READERS``."""

import math
import zipfile
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pyarrow import parquet

from pmh_lightning.domains.limits import require_cells, require_size
from pmh_lightning.domains.tables.delimited import MOST_LINES_ABOVE_HEADER, is_header, read_every_column
from pmh_lightning.errors import PMHError, listed, note

_OTHER_SPREADSHEETS = (".xls", ".ods", ".numbers")


def read_cells(path: Path, some_columns: Sequence[str]) -> pd.DataFrame:
    """The index is the row's number in the file. A header is known by naming half of ``some_columns``."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise PMHError(f"{path} is not a file. Give a table: CSV, .xlsx, Parquet, .npz or .npy.")
    if suffix in _OTHER_SPREADSHEETS:
        raise PMHError(f"{path} is a kind of spreadsheet that is not read. Save it as .xlsx or as 'CSV UTF-8'.")
    if suffix not in _READERS:
        return _without_blank_columns(read_every_column(path, some_columns))
    try:
        return _READERS[suffix](path, some_columns)
    except PMHError:
        raise
    except (OSError, ValueError, TypeError, KeyError, EOFError, SyntaxError, zipfile.BadZipFile) as error:
        raise PMHError(
            f"{path} is not a whole {suffix} file of numbers and text ({error}). Save it again, without a password."
        ) from error


def _read_workbook(path: Path, some_columns: Sequence[str]) -> pd.DataFrame:
    """The first sheet that has the header, with the hidden ones last. A stored number stays a number."""
    import openpyxl  # only workbooks need it

    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        for sheet in sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible"):
            sheet.reset_dimensions()  # some programs state them wrongly
            rows = sheet.iter_rows(values_only=True)
            for number, row in enumerate(islice(rows, MOST_LINES_ABOVE_HEADER), start=1):
                names = ["" if cell is None else str(cell).strip() for cell in row]
                if is_header(names, some_columns, max(len(some_columns) // 2, 1)):
                    if len(book.worksheets) > 1:
                        note(f"Of the sheets of {path.name}, only {sheet.title!r} is read.")
                    return _without_blank_columns(_rows_below(path, rows, names, number))
    raise PMHError(f"{path} needs a sheet with a header that names {listed(some_columns)}.")


def _rows_below(path: Path, rows: Any, names: list[str], header_row: int) -> pd.DataFrame:
    body, width, length = [], len(names), 0
    for row in rows:
        body.append(row)
        if any(cell not in (None, "") for cell in row):
            width, length = max(width, len(row)), len(body)
            require_cells(path, length * width)
    padded = [[*row[:width], *[None] * (width - len(row))] for row in body[:length]]
    cells = pd.DataFrame(padded, columns=range(width), dtype=object).convert_dtypes()
    cells.index += header_row + 1
    return cells.set_axis(names + [""] * (width - len(names)), axis=1)


def _read_parquet(path: Path, some_columns: Sequence[str]) -> pd.DataFrame:
    size = parquet.read_metadata(path)
    require_size(path, size.num_rows, size.num_columns)
    cells = pd.read_parquet(path)
    levels = [name for name in cells.index.names if name is not None and name not in cells.columns]
    return _numbered(cells.reset_index(levels) if levels else cells)


def _read_array(path: Path, some_columns: Sequence[str]) -> pd.DataFrame:
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    require_size(path, len(array), len(array.dtype.names or ()) or math.prod(array.shape[1:]))
    return _numbered(pd.DataFrame(np.array(array if array.dtype.names else array.reshape(len(array), -1))))


def _read_arrays(path: Path, some_columns: Sequence[str]) -> pd.DataFrame:
    with np.load(path, allow_pickle=False) as arrays:
        require_cells(path, sum(_stated_size(arrays.zip, name) for name in arrays.zip.namelist()))
        return _numbered(pd.concat([_columns_of(name, array) for name, array in arrays.items()], axis=1, join="outer"))


def _stated_size(archive: zipfile.ZipFile, name: str) -> int:
    with archive.open(name) as file:
        is_short = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
        return math.prod(read_header(file)[0])


def _columns_of(name: str, array: np.ndarray) -> pd.DataFrame:
    flat = array.reshape(len(array), -1)
    return pd.DataFrame(flat, columns=[name] if flat.shape[1] == 1 else [f"{name}[{i}]" for i in range(flat.shape[1])])


def _numbered(cells: pd.DataFrame) -> pd.DataFrame:
    return cells.set_axis(pd.RangeIndex(1, len(cells) + 1))


def _without_blank_columns(cells: pd.DataFrame) -> pd.DataFrame:
    def is_blank(place: int) -> bool:
        return cells.columns[place] == "" and cells.iloc[:, place].astype("string").fillna("").eq("").all()

    kept = [place for place in range(cells.shape[1]) if not is_blank(place)]
    return cells if len(kept) == cells.shape[1] else cells.iloc[:, kept]


#: Any other file is read as delimited text.
_READERS: dict[str, Callable[[Path, Sequence[str]], pd.DataFrame]] = {
    ".xlsx": _read_workbook,
    ".xlsm": _read_workbook,
    ".parquet": _read_parquet,
    ".pq": _read_parquet,
    ".npy": _read_array,
    ".npz": _read_arrays,
}
