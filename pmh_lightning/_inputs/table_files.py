"""A table's cells from delimited text, a spreadsheet, Parquet or NumPy."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from pyarrow import parquet

from pmh_lightning._inputs.delimited import MOST_LINES_ABOVE_HEADER, is_header, read_every_column
from pmh_lightning._inputs.limits import require_size
from pmh_lightning._inputs.notes import listed, note
from pmh_lightning.errors import PMHError

_OTHER_SPREADSHEETS = (".xls", ".ods", ".numbers")


def read_cells(path: Path, some_columns: Sequence[str]) -> pd.DataFrame:
    """The index is the row's number in the file. A header is known by naming half of ``some_columns``."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise PMHError(f"{path} is not a file. Give a table: CSV, .xlsx, Parquet, .npz or .npy.")
    if suffix in _OTHER_SPREADSHEETS:
        raise PMHError(f"{path} is a kind of spreadsheet that is not read. Save it as .xlsx or as 'CSV UTF-8'.")
    if suffix in (".parquet", ".pq", ".npy", ".npz"):
        cells = _read_binary(path, suffix)
        return cells.set_axis(pd.RangeIndex(1, len(cells) + 1))
    cells = _read_sheet(path, some_columns) if suffix in (".xlsx", ".xlsm") else read_every_column(path, some_columns)
    is_blank = [name == "" and (cells.iloc[:, place] == "").all() for place, name in enumerate(cells.columns)]
    return cells.loc[:, np.logical_not(is_blank)] if any(is_blank) else cells


def _read_sheet(path: Path, some_columns: Sequence[str]) -> pd.DataFrame:
    """The first sheet that has the header, as text."""
    import openpyxl  # noqa: F401 (without it, pandas would raise an error that does not name the extra)

    try:
        with pd.ExcelFile(path, engine="openpyxl") as book:
            for name in book.sheet_names:
                require_size(path, book.book[name].max_row or 0, 1)
                cells = book.parse(name, header=None, dtype=str, na_filter=False).fillna("")
                for row in range(min(len(cells), MOST_LINES_ABOVE_HEADER)):
                    if is_header(cells.iloc[row].tolist(), some_columns, max(len(some_columns) // 2, 1)):
                        if len(book.sheet_names) > 1:
                            note(f"Of the sheets of {path.name}, only {name!r} is read.")
                        return _below(cells.apply(lambda column: column.str.strip()), row)
    except PMHError:
        raise
    except (OSError, ValueError, KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise PMHError(f"{path} is not a whole .xlsx file ({error}). Save it again, without a password.") from error
    raise PMHError(f"{path} needs a sheet with a header that names {listed(some_columns)}.")


def _below(cells: pd.DataFrame, header: int) -> pd.DataFrame:
    body = cells.iloc[header + 1 :].set_axis(cells.iloc[header].tolist(), axis=1)
    return body.set_axis(body.index + 1).loc[(body != "").any(axis=1).to_numpy()]


def _read_binary(path: Path, suffix: str) -> pd.DataFrame:
    try:
        if suffix in (".parquet", ".pq"):
            size = parquet.read_metadata(path)
            require_size(path, size.num_rows, size.num_columns)
            cells = pd.read_parquet(path)
            return cells.reset_index() if cells.index.name else cells
        content = np.load(path, allow_pickle=False)
        if suffix == ".npy":
            return pd.DataFrame(content if content.dtype.names else content.reshape(len(content), -1))
        return pd.concat([_columns_of(name, array) for name, array in content.items()], axis=1, join="outer")
    except PMHError:
        raise
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise PMHError(f"{path} is not a whole {suffix} file of numbers and text ({error}). Save it again.") from error


def _columns_of(name: str, array: np.ndarray) -> pd.DataFrame:
    flat = array.reshape(len(array), -1)
    return pd.DataFrame(flat, columns=[name] if flat.shape[1] == 1 else [f"{name}[{i}]" for i in range(flat.shape[1])])
