"""How the rows of a source and a deployment are given their classes and split, whatever the rows are."""

import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from pmh_tasks.common.splits import SplitDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pmh_lightning.errors import DataWarning, PMHError, require_number

Side = Literal["source", "deployment"]

_NO_LABEL = -1
_HELD_OUT = 0.15
_FEWEST_SOURCE_ROWS = 20
_FEWEST_DEPLOYMENT_ROWS = 8
_FEWEST_LABELS_TO_SCORE = 12
_MOST_NAMED = 8


class TwoDomains(SplitDataModule, ABC):
    """The deployment is split into ``target_set``, which methods may estimate from, and validation and test rows.

    Its rows without labels all go into ``target_set``. Predictions are of all its rows, in their order.
    """

    drops_lone_row = True

    def __init__(
        self, source: str | None, deployment: str | None, pool_share: float, batch_size: int, num_workers: int
    ) -> None:
        super().__init__(batch_size, num_workers)
        require_number("pool_share", pool_share, positive=True, at_most=0.8)
        if source is None or deployment is None:
            raise PMHError(
                "name your labelled data and a sample from deployment: pmh study SOURCE DEPLOYMENT --out DIR"
            )
        self.source, self.deployment = Path(source).expanduser(), Path(deployment).expanduser()
        self._pool_share = pool_share

    @abstractmethod
    def read_labels(self) -> tuple[list[str | None], list[str | None]]:
        """Of each row of the source, and of the deployment; None where a row has none."""

    def learn_from(self, training_rows: Tensor) -> None:
        """Whatever is fitted to the data, such as a scale, sees these rows of the source alone."""

    @abstractmethod
    def dataset(self, side: Side, rows: Tensor, labels: Tensor) -> Dataset[Any]: ...

    def setup(self, stage: str) -> None:
        if hasattr(self, "test_set"):
            return
        if stage != "predict" and self.source.resolve() == self.deployment.resolve():
            raise PMHError("the source and the deployment are the same, so there is no shift. Give two samples.")
        source_names, deployment_names = self.read_labels()
        self.classes = _classes(self.source, source_names)
        source, deployment = (_numbered(names, self.classes) for names in (source_names, deployment_names))
        train, val, test = _split(source, [_HELD_OUT, _HELD_OUT])
        if not len(val) or not len(test):
            raise PMHError(f"{self.source}: its classes have too few rows each to set any aside. Give 7 or more.")
        self.learn_from(train)
        self._all_deployment = self.dataset("deployment", torch.arange(len(deployment)), deployment)
        if stage == "predict":  # of any rows, however few
            return
        pool, *scored = self._split_deployment(deployment_names, deployment)
        self.train_set, self.val_set, self.test_set = (self.dataset("source", r, source[r]) for r in (train, val, test))
        self.target_set, *self._scored = (self.dataset("deployment", r, deployment[r]) for r in (pool, *scored))

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        return {"deployment": self._scored[dataset is self.test_set]} if self._scored else {}

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader(self._all_deployment)

    def _split_deployment(self, names: list[str | None], labels: Tensor) -> list[Tensor]:
        """The pool and, if enough rows have labels, the validation and the test rows."""
        has_name = torch.tensor([name is not None for name in names], dtype=torch.bool)
        unlabelled, known = (~has_name).nonzero()[:, 0], int((labels != _NO_LABEL).sum())
        if foreign := Counter(name for name, y in zip(names, labels, strict=True) if name and y == _NO_LABEL):
            if not known:
                raise PMHError(
                    f"{self.deployment} has the classes {listed(foreign)}, and {self.source} has "
                    f"{listed(self.classes)}. None is shared: spell them alike."
                )
            note(
                f"Only the deployment has the classes {listed(foreign)}. No model could predict them, so their "
                f"{foreign.total()} rows are left out of the estimate and the scores."
            )
        if known + len(unlabelled) < _FEWEST_DEPLOYMENT_ROWS:
            raise PMHError(
                f"{self.deployment} has {known + len(unlabelled)} usable rows. An estimate of the shift needs "
                f"{_FEWEST_DEPLOYMENT_ROWS} at the very least, and a few hundred are better."
            )
        if known < _FEWEST_LABELS_TO_SCORE:
            how_many = f"only {known} labelled rows, too few to score on" if known else "no labels"
            note(f"The deployment has {how_many}, so the accuracy there is unknown.")
            return [(~has_name | (labels != _NO_LABEL)).nonzero()[:, 0]]
        if absent := [name for index, name in enumerate(self.classes) if index not in labels]:
            note(
                f"The deployment has no labelled row of the classes {listed(absent)}. An estimate without "
                "by_class may take the change in the classes' shares for a nuisance."
            )
        pooled = max(self._pool_share * (known + len(unlabelled)) - len(unlabelled), 0) / known
        test, val, pool = _split(labels, [(1 - pooled) / 3, pooled], by_class=False)
        note(
            f"Of the deployment's rows, {len(unlabelled) + len(pool):,} give the estimate, {len(val):,} are for "
            f"validation and {len(test):,} are the test."
        )
        return [torch.cat([unlabelled, pool]), val, test]


def note(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


def listed(names: Iterable[object]) -> str:
    shown = list(map(repr, names))
    more = f" and {len(shown) - _MOST_NAMED} more" if len(shown) > _MOST_NAMED else ""
    return ", ".join(shown[:_MOST_NAMED]) + more


def _classes(path: Path, names: list[str | None]) -> list[str]:
    """Letter case does not tell classes apart. Each keeps its first spelling."""
    given = [name for name in names if name is not None]
    if len(given) < len(names):
        note(f"{len(names) - len(given):,} rows of the source have no label, and are left out.")
    spellings = {name.casefold(): name for name in reversed(given)}
    if len(spellings) < 2 or len(given) < _FEWEST_SOURCE_ROWS:
        raise PMHError(
            f"{path} has {len(given)} labelled rows in {len(spellings)} classes. A study needs two classes or more, "
            f"and {_FEWEST_SOURCE_ROWS} rows at the very least."
        )
    counts = Counter(name.casefold() for name in given)
    if rare := [spellings[key] for key, count in counts.items() if count * _HELD_OUT < 1]:
        note(f"The source's classes {listed(rare)} have too few rows to be tested. Are they misspelt?")
    return [spellings[key] for key in sorted(spellings)]


def _numbered(names: list[str | None], classes: list[str]) -> Tensor:
    numbers = {name.casefold(): index for index, name in enumerate(classes)}
    return torch.tensor([numbers.get(name.casefold(), _NO_LABEL) if name else _NO_LABEL for name in names]).long()


def _split(labels: Tensor, shares: Sequence[float], by_class: bool = True) -> list[Tensor]:
    """The labelled rows that are left, and then each share of them. The same whatever the run's seed."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    order = order[labels[order] != _NO_LABEL]
    groups = [order[labels[order] == label] for label in labels[order].unique()] if by_class else [order]
    parts = []
    for rows in groups:
        counts = [int(share * len(rows)) for share in shares]
        parts.append(rows.split([len(rows) - sum(counts), *counts]))
    joined = (torch.cat(part) for part in zip(*parts, strict=True))
    return [order[torch.isin(order, rows)] for rows in joined]  # shuffled, so that the first batch has every class
