"""From what a user wants predictions of to batches of a model's inputs."""

from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pmh_lightning.domains.tables.cells import Decimal
from pmh_lightning.domains.tables.encoding import Categories, Numbers, TableEncoding, without_codes
from pmh_lightning.domains.tables.files import read_cells
from pmh_lightning.domains.tables.table import DataTable
from pmh_lightning.errors import PMHError, listed, note

_ROWS_IN_A_BATCH, _IMAGES_IN_A_BATCH = 1024, 32
#: In standard deviations of the training rows.
_FAR = 50


@dataclass(frozen=True)
class NewRows:
    """``ids`` has an entry for each row. ``with_data`` holds the positions of those that the ``batches`` are of."""

    ids: pd.Series
    with_data: np.ndarray
    batches: Iterable[Tensor]


def of_table(data: Any, encoding: TableEncoding, id: str | None, decimal: Decimal | None) -> NewRows:
    if isinstance(data, pd.DataFrame):
        table, index = DataTable.of("The DataFrame", data, decimal, encoding.decimal, "decimal"), data.index
    elif isinstance(data, str | PathLike):
        path = Path(data).expanduser()
        cells = read_cells(path, encoding.names)
        table, index = DataTable.of(path, cells, decimal, encoding.decimal, "--decimal"), pd.RangeIndex(len(cells))
    else:
        raise PMHError(f"`data`: got {type(data).__name__}, but columns are found by name. Give a DataFrame or a path.")
    named = table.find(encoding.id) if id is None else table.require("id", id)
    if named is None:
        ids = pd.Series(np.arange(1, len(table) + 1), index, name="row")
    else:
        ids = pd.Series(named.cells.array, index, name=named.name)
    of_numbers = [column for own, column in encoding.matched(table) if isinstance(own, Numbers)]
    is_stray = table.holds_no_data(of_numbers, lone_values=False)
    is_stray |= ~np.any([own.has_value(column) for own, column in encoding.matched(table)], axis=0)
    if is_stray.any():
        note(
            f"The rows {listed(table.rows[is_stray].tolist())} hold a total, units or a remark, or no value that the "
            "model reads. They get no prediction."
        )
        table = table.take(np.flatnonzero(~is_stray))
    inputs = encoding.encode(table)
    _note_surprises(table, encoding)
    return NewRows(ids, np.flatnonzero(~is_stray), inputs.split(_ROWS_IN_A_BATCH) if len(table) else [])


def of_images(data: Any, size: int, levels: list[float] | None) -> NewRows:
    from pmh_lightning.domains.images.files import Image, images_in, square  # these need Pillow

    given = [data] if isinstance(data, str | PathLike | Image.Image) else data
    if not isinstance(given, list | tuple) or not all(isinstance(one, str | PathLike | Image.Image) for one in given):
        raise PMHError(
            f"`data`: got {type(data).__name__}. Give a folder, a file, or a list of files or Pillow images."
        )
    images = [one if isinstance(one, Image.Image) else Path(one).expanduser() for one in given]
    names = [str(getattr(one, "filename", "") if isinstance(one, Image.Image) else one) for one in images]
    root = images[0] if len(images) == 1 else None
    if isinstance(root, Path) and root.is_dir():
        paths = images_in(root)
        images, names = [*paths], [path.relative_to(root).as_posix() for path in paths]
    for path in (one for one in images if isinstance(one, Path) and not one.is_file()):
        raise PMHError(f"{path} is not a file. Give a folder of images, or the images' own paths.")
    batches = (
        torch.stack([square(one, size, levels) for one in some])
        for some in (images[start : start + _IMAGES_IN_A_BATCH] for start in range(0, len(images), _IMAGES_IN_A_BATCH))
    )
    return NewRows(pd.Series(names, name="file"), np.arange(len(images)), batches)


def _note_surprises(table: DataTable, encoding: TableEncoding) -> None:
    gaps, far = {}, []
    for own, column in encoding.matched(table):
        if isinstance(own, Categories):
            new = own.unknown_in(column)
            if new:
                note(
                    f"The column {own.name!r} has the values {listed(new)}, which training rarely or never "
                    "had. The model reads them as belonging to none of the categories that it knows."
                )
            continue
        values = without_codes(column.numbers, own.missing_codes)
        if np.isnan(values).any():
            gaps[own.name] = int(np.isnan(values).sum())
        if (np.abs(values - own.mean) > _FAR * own.scale).any():
            far.append(own.name)
    if gaps:
        note(
            f"Values are missing in the columns {listed(gaps)}, {sum(gaps.values()):,} in all. Each is taken to be "
            "its column's median in the training rows."
        )
    if far:
        note(
            f"The columns {listed(far)} have values over {_FAR} standard deviations from the training rows' mean. "
            "Look for other units, or for a code that stands for a missing value."
        )
