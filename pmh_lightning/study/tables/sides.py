"""The rows that a table's arms learn from."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Labelled = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Sides:
    """The encoded rows of both sides. No test row is among them.

    Attributes:
        source: Labelled rows of the source.
        labelled: The rows of the deployment that have labels. There may be none.
        unlabelled: Its other rows.
        classes: How many there are, or None if the label is a quantity.
        data: The DataModule that they are from.
    """

    source: Labelled
    labelled: Labelled
    unlabelled: Tensor
    classes: int | None
    data: Any = None

    @staticmethod
    def of(data: Any) -> "Sides | None":
        """None unless ``data`` holds a source and a deployment as tensors of shape ``(rows, columns)``."""
        sets = [getattr(getattr(data, name, None), "tensors", ()) for name in ("train_set", "target_set")]
        if not hasattr(data, "labelled_set") or not all(len(own) == 2 and own[0].ndim == 2 for own in sets):
            return None
        source, (x, y) = sets
        has_label = y >= 0 if data.classes else y.isfinite()
        return Sides(source, data.labelled_set.tensors, x[~has_label], data.classes and len(data.classes), data)

    @property
    def deployment(self) -> Tensor:
        return torch.cat([self.labelled[0], self.unlabelled])

    @property
    def has_labels(self) -> bool:
        """Whether any of the deployment's rows do."""
        return len(self.labelled[1]) > 0

    def with_validation_rows(self) -> "Sides":
        """For the model that is kept, once the validation rows have scored the one that was fitted without them."""
        scored = self.data.shifted(self.data.val_set).get("deployment")
        labelled = self.labelled if scored is None else joined(self.labelled, scored.tensors)
        return replace(self, source=joined(self.source, self.data.val_set.tensors), labelled=labelled)

    def without_labels(self) -> "Sides":
        x, y = self.labelled
        return replace(self, labelled=(x[:0], y[:0]), unlabelled=self.deployment)

    def at_most(self, rows: int) -> "Sides":
        """With no more than so many rows of each kind, drawn at random."""

        def some(*columns: Tensor) -> Any:
            kept = torch.randperm(len(columns[0]), generator=torch.Generator().manual_seed(0))[:rows].sort().values
            return tuple(column[kept] for column in columns)

        return replace(
            self, source=some(*self.source), labelled=some(*self.labelled), unlabelled=some(self.unlabelled)[0]
        )


def joined(first: Labelled, second: Labelled) -> Labelled:
    return torch.cat([first[0], second[0]]), torch.cat([first[1], second[1]])
