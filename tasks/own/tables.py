from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd
from pmh_tasks.own.columns import DataTable, as_names, encoded
from pmh_tasks.own.domains import Side, TwoDomains, listed, note
from pmh_tasks.own.table_files import MISSING, Decimal, read_any_table
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from pmh_lightning.errors import PMHError, choices_hint

_FEWEST_CLASSES_TO_DOUBT = 20


class TableData(TwoDomains):
    """Two tables, whose columns are matched by name.

    Args:
        source: A labelled table: CSV or other delimited text, Parquet, ``.npz`` or ``.npy``.
        deployment: A sample of the rows that the model will meet, with labels for all, some or none.
        label: The column that holds the class.
        ignore: Columns to leave out.
        categories: Columns to read as categories, even if they hold numbers.
        decimal: The mark before decimals. By default, it follows from each file's numbers.
        pool_share: The share of the deployment's rows that the nuisance is estimated from, if they have labels.
        batch_size: Rows in a batch.
    """

    def __init__(
        self,
        source: str | None = None,
        deployment: str | None = None,
        label: str = "label",
        ignore: list[str] | None = None,
        categories: list[str] | None = None,
        decimal: Decimal | None = None,
        pool_share: float = 0.4,
        batch_size: int = 64,
    ) -> None:
        super().__init__(source, deployment, pool_share, batch_size, num_workers=0)
        self.save_hyperparameters(ignore=["source", "deployment"])
        self._label, self._ignore, self._categories, self._decimal = label, ignore or [], categories or [], decimal

    def read_labels(self) -> tuple[list[str | None], list[str | None]]:
        source = self._read(self.source, [self._label])
        deployment = self._read(self.deployment, list(source.cells))
        label = _column(source, "label", self._label)
        unused = {label, *(_column(source, "ignore", name) for name in self._ignore)}
        self._tables, self._columns = (source, deployment), [name for name in source.cells if name not in unused]
        shared = {deployment.find(name) for name in source.cells}
        if extra := [name for name in deployment.cells if name not in shared]:
            note(f"Left out, as only the deployment has them: the columns {listed(extra)}.")
        _require_classes(source, label)
        if source.cells[label].isna().any():
            note(f"These count as no label, in any letter case: {listed(MISSING)}. If one is a class, rename it.")
        return _labels(source, label), _labels(deployment, label)

    def learn_from(self, training_rows: Tensor) -> None:
        categories = [_column(self._tables[0], "categories", name) for name in self._categories]
        source, deployment = encoded(*self._tables, self._columns, categories, training_rows.numpy())
        self._values, self.features = {"source": source, "deployment": deployment}, source.shape[1]

    def dataset(self, side: Side, rows: Tensor, labels: Tensor) -> Dataset[Any]:
        return TensorDataset(self._values[side][rows], labels)

    def _read(self, path: Path, some_columns: list[str]) -> DataTable:
        if not path.is_file():
            raise PMHError(f"{path} is not a file. Give a table: CSV, Parquet, .npz or .npy.")
        cells = _read_once(path.resolve(), path.stat().st_mtime_ns, tuple(some_columns), self._decimal)
        if stray := cells.attrs.get("left_out"):
            note(f"Left out of {path.name}, as they hold a total, units or a remark: the rows {listed(stray)}.")
        return DataTable(path, cells)


@lru_cache(maxsize=2)
def _read_once(path: Path, changed: int, some_columns: tuple[str, ...], decimal: Decimal | None) -> pd.DataFrame:
    """Each run of a study makes its own DataModule."""
    return read_any_table(path, some_columns, decimal)


def _column(table: DataTable, argument: str, name: str) -> str:
    if (found := table.find(name)) is None:
        raise PMHError(f"{argument}: {table.path} has no column {name!r}. {choices_hint(name, table.cells)}")
    return found


def _labels(table: DataTable, label: str) -> list[str | None]:
    if (column := table.find(label)) is None:
        return [None] * len(table.cells)
    return [None if pd.isna(name) else name for name in as_names(table.cells[column])]


def _require_classes(table: DataTable, label: str) -> None:
    values = table.cells[label].dropna()
    count = values.nunique()
    are_fractions = values.dtype.kind == "f" and (values % 1 != 0).any()
    if count > _FEWEST_CLASSES_TO_DOUBT and (are_fractions or count > len(values) / 5):
        raise PMHError(
            f"label: {label!r} has {count:,} different values in {len(values):,} rows, so it does not hold classes. "
            "Name the column that does. To predict a quantity, give study() a module of your own."
        )
