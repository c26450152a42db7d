from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch.utils.data import Dataset

from pmh_lightning.arms.arm import DirectArm
from pmh_lightning.domains.data import TwoDomains
from pmh_lightning.domains.labels import NO_CLASS
from pmh_lightning.domains.tables.arms import TABLE_ARMS
from pmh_lightning.domains.tables.cells import Decimal
from pmh_lightning.domains.tables.encoding import TableEncoding
from pmh_lightning.domains.tables.reading import TableOptions, TableReading, Task, read_rows
from pmh_lightning.domains.tables.rows import TableRows, collated
from pmh_lightning.errors import require_choice

#: A set is scored in this many batches, unless one would then hold more rows than this.
_SCORED_BATCHES, _MOST_ROWS_SCORED_AT_ONCE = 32, 4096


class TableData(TwoDomains):
    """Your own two tables, a labelled source and a sample from deployment, whose columns are matched by name.

    Args:
        source: The labelled table, as CSV or other delimited text, ``.xlsx``, Parquet, ``.npz`` or ``.npy``.
        deployment: The table with a sample of the rows that the model will meet. All, some or none of them may have
            labels.
        label: The column that holds the class or the quantity.
        ignore: The columns to leave out.
        categories: The columns to read as categories, even if they hold numbers.
        decimal: The decimal mark of the numbers. By default it follows from each file's numbers.
        pool_share: The share of the deployment's rows that the nuisance is estimated from, if they have labels.
        batch_size: The number of rows in a training batch. A long table is scored in larger batches.
        task: Whether the label is a class or a quantity. By default it follows from the label's values.
        pairs: Two tables of the same samples, as the source and as the deployment measure them. They need no labels.
        id: The column that names each row, by which pairs are matched. By default it is one that looks like an id.
        group: The column, such as a patient's number, whose rows stay on one side of each split if they share its
            value.
        keep: The columns to use even if they look as if they would mislead.
        missing: The numbers that stand for a missing value, by column, and the words that do so in the label. The study
            asks for them where it finds a likely one.
        case_sensitive: Whether letter case tells classes and categories apart.
        train_share: The share of the deployment's labelled rows that methods may learn from. By default it is
            ``pool_share``, or less if few would be left to score on.
        safeguards: Whether to look for copies, misleading columns, codes and numbers that differ only as text.
    """

    collate = staticmethod(collated)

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
        task: Task | None = None,
        pairs: list[str] | None = None,
        id: str | None = None,
        group: str | None = None,
        keep: list[str] | None = None,
        missing: dict[str, list[float | str]] | None = None,
        case_sensitive: bool = False,
        train_share: float | None = None,
        safeguards: bool = True,
    ) -> None:
        super().__init__(source, deployment, pairs, pool_share, train_share, safeguards, batch_size, num_workers=0)
        self.save_hyperparameters(ignore=["source", "deployment", "pairs"])
        if task is not None:
            require_choice("task", task, get_args(Task))
        self._options = TableOptions(
            label,
            task,
            id,
            group,
            ignore or [],
            keep or [],
            categories or [],
            missing or {},
            decimal,
            case_sensitive,
            safeguards,
        )

    def options(self) -> TableOptions:
        return self._options

    def read(self) -> TableReading:
        return TableReading(self.source, self.deployment, self.pairs, self._options)

    def read_frozen(self, inputs: dict[str, Any]) -> Dataset[Any]:
        encoding = TableEncoding.from_dict(inputs)
        table = read_rows(self.deployment, encoding.names, self._options.decimal)
        return TableRows(encoding.encode(table), torch.full((len(table),), NO_CLASS))

    def arms(self) -> Sequence[DirectArm]:
        return TABLE_ARMS

    def sizes(self) -> dict[str, Any]:
        return {"features": self.features, "classes": self.classes, "quantity": self.quantity}

    @property
    def features(self) -> int:
        """The number of inputs that a row is encoded as."""
        return self.reading.values("source").shape[1]

    def _rows_scored_at_once(self, dataset: Dataset[Any]) -> int:
        """In small batches, scoring a long table takes longer than training."""
        rows = min(len(dataset) // _SCORED_BATCHES, _MOST_ROWS_SCORED_AT_ONCE)  # type: ignore[arg-type]
        return max(rows, self.batch_size)
