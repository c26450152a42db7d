"""The frozen map from a table's rows to a model's inputs. It is ours so that an export needs no scikit-learn."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmh_lightning.domains.names import places
from pmh_lightning.domains.tables.cells import Column, Decimal
from pmh_lightning.domains.tables.table import DataTable
from pmh_lightning.errors import PMHError, listed


@dataclass(frozen=True)
class Numbers:
    """``(x - mean) / scale``, where an ``x`` that is missing or is one of the ``missing_codes`` is the ``fill``."""

    name: str
    mean: float
    scale: float
    fill: float
    missing_codes: list[float]
    unit: str = ""

    width = 1

    def encode(self, table: DataTable, column: Column) -> np.ndarray:
        if column.unit not in ("", self.unit):
            raise PMHError(
                f"{table.origin}: {column.name} is in {column.unit}, and in the source it is "
                f"{f'in {self.unit}' if self.unit else 'a plain number'}. Write it as the source does."
            )
        values = without_codes(table.numbers_of(column), self.missing_codes)
        return (np.where(np.isnan(values), self.fill, values) - self.mean) / self.scale

    def has_value(self, column: Column) -> np.ndarray:
        return column.is_present


@dataclass(frozen=True)
class Categories:
    """One input for each of the ``values``, of which the empty one stands for a missing value. Others count as none."""

    name: str
    values: list[str]
    case_sensitive: bool

    @property
    def width(self) -> int:
        return len(self.values)

    def encode(self, table: DataTable, column: Column) -> np.ndarray:
        codes, _, found = self._looked_up(column)
        return found[codes] == np.arange(self.width)[:, None]

    def has_value(self, column: Column) -> np.ndarray:
        codes, names, _ = self._looked_up(column)
        return np.array([name != "" for name in names], dtype=bool)[codes]

    def unknown_in(self, column: Column) -> list[str]:
        _, names, found = self._looked_up(column)
        return sorted({name for name, place in zip(names, found, strict=True) if place < 0})

    def _looked_up(self, column: Column) -> tuple[np.ndarray, list[str], np.ndarray]:
        codes, names = column.names(known=self.values)
        return codes, names, places(names, self.values, case_sensitive=self.case_sensitive)


@dataclass(frozen=True)
class TableEncoding:
    """The ``columns`` in the order of the inputs, the deployment's ``decimal`` mark, and the column of ids, if any."""

    columns: list[Numbers | Categories]
    decimal: Decimal
    id: str | None

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def matched(self, table: DataTable) -> list[tuple[Numbers | Categories, Column]]:
        found = table.find_each(self.names)
        missing = [name for name, column in zip(self.names, found, strict=True) if column is None]
        if missing:
            raise PMHError(
                f"{table.origin} lacks the columns {listed(missing)}, which the model reads; it has "
                f"{listed(table.columns)}. Name them as in training."
            )
        return [(own, column) for own, column in zip(self.columns, found, strict=True) if column is not None]

    def encode(self, table: DataTable) -> Tensor:
        """As float32, of shape ``(batch, inputs)``."""
        inputs = np.empty((sum(column.width for column in self.columns), len(table)), dtype=np.float32)
        start = 0
        for own, column in self.matched(table):
            with np.errstate(over="ignore"):
                inputs[start : start + own.width] = own.encode(table, column)
            is_finite = np.isfinite(inputs[start])
            if not is_finite.all():
                row = table.rows[int(is_finite.argmin())]
                raise PMHError(f"{table.origin}, row {row}: {own.name} is too large. Mend or empty that cell.")
            start += own.width
        return torch.from_numpy(inputs).T.contiguous()

    def as_dict(self) -> dict[str, Any]:
        return {"kind": "table", **asdict(self)}

    @staticmethod
    def from_dict(content: Mapping[str, Any]) -> "TableEncoding":
        columns = [Categories(**c) if "values" in c else Numbers(**c) for c in content["columns"]]
        return TableEncoding(columns, content["decimal"], content["id"])


def without_codes(values: np.ndarray, codes: list[float]) -> np.ndarray:
    if not codes:
        return values
    # Compared in float32, so that a code such as -99.9 is found in a file of either precision.
    with np.errstate(over="ignore"):
        return np.where(np.isin(values.astype(np.float32), np.array(codes, np.float32)), np.nan, values)
