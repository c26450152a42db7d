"""The rows that the arms without a Trainer learn from, and those that they are scored on."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pmh_lightning.errors import PMHWarning
from pmh_lightning.estimate import from_domains
from pmh_lightning.nuisance import Subspace

Labelled = tuple[Tensor, Tensor]

_MOST_ROWS_ESTIMATED_FROM = 4096


@dataclass(frozen=True)
class Sides:
    """The encoded rows of both sides that an arm may learn from. Rows that are not a table's have no columns here.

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

    @property
    def deployment(self) -> Tensor:
        return torch.cat([self.labelled[0], self.unlabelled])

    @property
    def is_table(self) -> bool:
        return self.source[0].shape[1] > 0

    @cached_property
    def difference(self) -> Subspace:
        """How the sides' rows differ. Several arms need it, and on a wide table it takes seconds."""
        some = self.at_most(_MOST_ROWS_ESTIMATED_FROM)
        with warnings.catch_warnings(action="ignore", category=PMHWarning):  # the preflight says what it thinks of it
            return from_domains(some.source[0], some.deployment)

    def at_most(self, rows: int) -> "Sides":
        """With no more than so many rows of each kind, drawn at random."""

        def some(*columns: Tensor) -> Any:
            kept = torch.randperm(len(columns[0]), generator=torch.Generator().manual_seed(0))[:rows].sort().values
            return tuple(column[kept] for column in columns)

        return replace(
            self, source=some(*self.source), labelled=some(*self.labelled), unlabelled=some(self.unlabelled)[0]
        )


@dataclass(frozen=True)
class Splits:
    """All the rows of a DataModule of two domains.

    Attributes:
        training: What a model may learn from if the validation rows are to score it.
        val: The validation rows of the source, as ``"clean"``, and of the deployment, as ``"shifted"``, if it has any.
        test: The test rows of the source and of the deployment, under the same names as in ``val``.
        predicted: Every row of the deployment, in order.
    """

    training: Sides
    val: dict[str, Labelled]
    test: dict[str, Labelled]
    predicted: Tensor

    @staticmethod
    def of(data: Any) -> "Splits | None":
        """None for any other data."""
        if not all(hasattr(data, name) for name in ("train_set", "target_set", "labelled_set", "classes")):
            return None

        def scored(clean: Any) -> dict[str, Labelled]:
            sets = {"clean": clean, "shifted": data.shifted(clean).get("deployment")}
            return {name: _rows(rows) for name, rows in sets.items() if rows is not None}

        x, y = _rows(data.target_set)
        has_label = y >= 0 if data.classes else y.isfinite()
        classes = len(data.classes) if data.classes else None
        training = Sides(_rows(data.train_set), (x[has_label], y[has_label]), x[~has_label], classes, data)
        return Splits(
            training, scored(data.val_set), scored(data.test_set), _rows(data.predict_dataloader().dataset)[0]
        )

    @cached_property
    def all_but_test(self) -> Sides:
        """For the model that is kept, once the validation rows have scored the one that was fitted without them."""
        sides = self.training
        labelled = joined(sides.labelled, self.val["shifted"]) if "shifted" in self.val else sides.labelled
        return replace(sides, source=joined(sides.source, self.val["clean"]), labelled=labelled)


def joined(first: Labelled, second: Labelled) -> Labelled:
    return torch.cat([first[0], second[0]]), torch.cat([first[1], second[1]])


def _rows(dataset: Any) -> Labelled:
    if (tensors := getattr(dataset, "tensors", None)) is not None and tensors[0].ndim == 2:
        return tensors
    return torch.zeros(len(dataset), 0), torch.tensor([dataset[row][1] for row in range(len(dataset))])
