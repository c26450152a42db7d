"""How the samples of a source and a deployment are split and served, whatever the samples are."""

import json
import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from pmh_tasks.common.splits import SplitDataModule
from pmh_tasks.own.kinship import Kinship
from pmh_tasks.own.labels import Labels, has_label, unlabelled
from pmh_tasks.own.shift import label_shift
from pmh_tasks.own.splitting import HELD_OUT, split
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pmh_lightning._inputs.delimited import name_key
from pmh_lightning._inputs.listing import files_in
from pmh_lightning._inputs.notes import listed, note
from pmh_lightning.errors import DataWarning, PMHError, require_number

Side = Literal["source", "deployment", "source_pairs", "deployment_pairs"]

_STATE_FORMAT = 1
_FEWEST_DEPLOYMENT_ROWS = 8
_FEWEST_LABELS_TO_SCORE = 12
_FEWEST_NAMED_GROUPS = 3

#: What the last reading was of, what it gave, and what it warned of. Each run of a study makes its own DataModule.
_last_read: dict[Hashable, tuple[dict[str, Any], list[warnings.WarningMessage]]] = {}


class Reading(Protocol):
    """Both sides as they were read, before they are split."""

    labels: Labels
    kinship: Kinship
    #: How many pairs there are.
    pairs: int

    def learn_from(self, training_rows: Tensor) -> dict[str, int]:
        """Fits a scale or the like to these samples of the source alone, and returns the sizes that a model needs."""

    def dataset(self, side: Side, rows: Tensor, labels: Tensor) -> Dataset[Any]: ...

    def inputs(self) -> dict[str, Any]:
        """The frozen preprocessing, as JSON."""

    def shift(self) -> dict[str, Any]:
        """How the sides' inputs differ, as JSON."""


class TwoDomains(SplitDataModule, ABC):
    """The base class of a source and a deployment, which it splits and serves.

    The deployment is split into ``target_set``, which methods may learn from, and validation and test samples. Its
    samples without labels all go into ``target_set``. Predictions are of all its samples, in their order.

    Attributes:
        labelled_set: The samples of ``target_set`` that have labels.
        source_pairs: The paired samples as the source measures them, or None without pairs.
        deployment_pairs: The same samples as the deployment measures them, or None without pairs.
        classes: The names of the classes, or None if the label is a quantity.
        quantity: The mean and the standard deviation of a quantity in the training samples, or None for classes.
    """

    drops_lone_row = True

    target_set: Dataset[Any]
    labelled_set: Dataset[Any]
    source_pairs: Dataset[Any] | None
    deployment_pairs: Dataset[Any] | None
    classes: list[str] | None
    quantity: list[float] | None
    _scored: list[Dataset[Any]]
    _all_deployment: Dataset[Any]
    _inputs: str
    _shift: Any

    def __init__(
        self,
        source: str | None,
        deployment: str | None,
        pairs: list[str] | None,
        pool_share: float,
        train_share: float | None,
        safeguards: bool,
        batch_size: int,
        num_workers: int,
    ) -> None:
        super().__init__(batch_size, num_workers)
        require_number("pool_share", pool_share, positive=True, at_most=0.8)
        if train_share is not None:
            require_number("train_share", train_share, at_most=1)
        if source is None or deployment is None:
            raise PMHError(
                "no data was given. Name your labelled data and a sample from deployment, as in `pmh study SOURCE "
                "DEPLOYMENT --out DIR`."
            )
        if pairs is not None and len(pairs) != 2:
            raise PMHError(
                "`pairs`: give two, which hold the same samples as the source and as the deployment measure them, as "
                "in `--pairs A B`."
            )
        self.source, self.deployment = Path(source).expanduser(), Path(deployment).expanduser()
        self.pairs = [Path(path).expanduser() for path in pairs or ()]
        self._pool_share, self._train_share, self._safeguards = pool_share, train_share, safeguards
        self._frozen: dict[str, Any] | None = None

    @abstractmethod
    def options(self) -> object:
        """Those of the subclass that bear on what ``read`` gives."""

    @abstractmethod
    def read(self) -> Reading: ...

    @abstractmethod
    def read_frozen(self, inputs: dict[str, Any]) -> Dataset[Any]:
        """The deployment's samples under the preprocessing that a checkpoint was trained with."""

    @property
    def is_quantity(self) -> bool:
        return self.classes is None

    @property
    def has_deployment_labels(self) -> bool:
        self.prepare("fit")
        return bool(self._scored)

    def setup(self, stage: str) -> None:
        # A Trainer loads its checkpoint after this. If that holds the preprocessing, predictions need no source.
        if stage != "predict" or self.trainer is None:
            self.prepare(stage)

    def prepare(self, stage: str) -> None:
        if hasattr(self, "test_set"):
            return
        if stage != "predict" and self.source.resolve() == self.deployment.resolve():
            raise PMHError(
                "the source and the deployment are the same, so there is no shift. Give two different sets of data."
            )
        files = tuple(map(_stamps, (self.source, self.deployment, *self.pairs)))
        key = type(self), files, repr(self.options()), self._pool_share, self._train_share, stage == "predict"
        if key not in _last_read:
            _last_read.clear()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", DataWarning)
                _last_read[key] = self._prepared(self.read(), stage), caught
        found, caught = _last_read[key]
        for warning in caught:
            warnings.warn(warning.message, stacklevel=2)
        vars(self).update(found)

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        return {"deployment": self._scored[dataset is self.test_set]} if self._scored else {}

    def predict_dataloader(self) -> DataLoader[Any]:
        if self._frozen is not None and not hasattr(self, "test_set"):
            return self._loader(self.read_frozen(self._frozen))
        self.prepare("predict")
        return self._loader(self._all_deployment)

    def state_dict(self) -> dict[str, Any]:
        self.prepare("fit")
        return {"format": _STATE_FORMAT, "inputs": self._inputs, "safeguards": self._safeguards}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["format"] > _STATE_FORMAT:
            raise PMHError(f"The checkpoint has format {state_dict['format']}, which needs a newer pmh-lightning.")
        self._frozen = json.loads(state_dict["inputs"])
        if hasattr(self, "test_set") and _layout(state_dict["inputs"]) != _layout(self._inputs):
            raise PMHError(
                f"The checkpoint was trained on other columns or categories than {self.source} gives now, or on "
                "another order of them. Give the data that it was made for."
            )

    def data_card(self) -> dict[str, Any]:
        """What a study keeps of its data, for its report and for an export, as JSON."""
        self.prepare("fit")
        return {"inputs": json.loads(self._inputs), "classes": self.classes, "shift": self._shift}

    def _prepared(self, reading: Reading, stage: str) -> dict[str, Any]:
        """The attributes that follow from the data."""
        labels = reading.labels
        train, val, test = self._split_source(labels, reading.kinship)
        found: dict[str, Any] = {**reading.learn_from(train), "classes": labels.classes, "quantity": None}
        if labels.classes is None:
            found["quantity"] = [float(labels.source[train].mean()), float(labels.source[train].std()) or 1.0]

        def of_deployment(rows: Tensor) -> Dataset[Any]:
            return reading.dataset("deployment", rows, labels.deployment[rows])

        found["_all_deployment"] = of_deployment(torch.arange(len(labels.deployment)))
        if stage == "predict":  # of any samples, however few
            return found
        pool, *scored = self._split_deployment(labels, reading.kinship)
        for name, rows in (("train_set", train), ("val_set", val), ("test_set", test)):
            found[name] = reading.dataset("source", rows, labels.source[rows])
        for side in ("source_pairs", "deployment_pairs"):
            rows, none = torch.arange(reading.pairs), unlabelled(reading.pairs, labels.source)
            found[side] = reading.dataset(side, rows, none) if reading.pairs else None
        return found | {
            "target_set": of_deployment(pool),
            "labelled_set": of_deployment(pool[has_label(labels.deployment[pool])]),
            "_scored": [of_deployment(rows) for rows in scored],
            "_inputs": json.dumps(reading.inputs()),
            "_shift": reading.shift() | label_shift(labels),
        }

    def _split_source(self, labels: Labels, kinship: Kinship) -> list[Tensor]:
        is_taken = has_label(labels.source)
        if kinship.is_named and len(kinship.source[is_taken].unique()) < _FEWEST_NAMED_GROUPS:
            raise PMHError(f"`group`: {self.source} has too few groups to split. Give {_FEWEST_NAMED_GROUPS} or more.")
        classes = None if labels.classes is None or kinship.is_named else labels.source
        train, val, test = split(is_taken, [HELD_OUT, HELD_OUT], kinship.source, classes, int(kinship.is_named))
        if not len(val) or not len(test):
            raise PMHError(
                f"{self.source}: its classes have too few different samples each to set any aside. Give 7 or more of "
                "each class."
            )
        return [train, val, test]

    def _split_deployment(self, labels: Labels, kinship: Kinship) -> list[Tensor]:
        """The pool and, if enough samples have labels, the validation and the test samples."""
        self._check_deployment(labels)
        is_scorable = has_label(labels.deployment) & ~kinship.is_from_source
        others, known = (~is_scorable & ~labels.is_foreign).nonzero()[:, 0], int(is_scorable.sum())
        pooled = self._train_share
        if pooled is None:
            pooled = max(self._pool_share * (known + len(others)) - len(others), 0) / max(known, 1)
        scored: list[Tensor] = []
        if known * (1 - (self._train_share or 0)) >= _FEWEST_LABELS_TO_SCORE:
            classes = None if self._train_share is None or labels.classes is None else labels.deployment
            test, val, pool = split(is_scorable, [(1 - pooled) / 3, pooled], kinship.deployment, classes)
            scored = [val, test] if len(val) and len(test) else []
        if not scored:
            how_many = f"only {known} labelled samples, too few to score on" if known else "no labels"
            note(f"The deployment has {how_many}, so the accuracy there is unknown.")
            return [(~labels.is_foreign).nonzero()[:, 0]]
        present = set(labels.deployment.unique().tolist())
        if absent := [name for index, name in enumerate(labels.classes or ()) if index not in present]:
            note(
                f"The deployment has no labelled sample of the classes {listed(absent)}. An estimate without "
                "`by_class` may take the change in the classes' shares for a nuisance."
            )
        note(
            f"Of the deployment's samples, {len(others) + len(pool):,} give the estimate, {len(val):,} are for "
            f"validation and {len(test):,} are the test."
        )
        return [torch.cat([others, pool]), *scored]

    def _check_deployment(self, labels: Labels) -> None:
        if labels.foreign and not has_label(labels.deployment).any():
            raise PMHError(
                f"{self.deployment} has the classes {listed(labels.foreign)}, and {self.source} has "
                f"{listed(labels.classes or ())}. None is shared, so spell the classes alike on both sides."
            )
        if labels.foreign:
            note(
                f"Only the deployment has the classes {listed(labels.foreign)}. No model could predict them, so their "
                f"{labels.foreign.total()} samples are left out of the estimate and the scores."
            )
        if (usable := int((~labels.is_foreign).sum())) < _FEWEST_DEPLOYMENT_ROWS:
            raise PMHError(
                f"{self.deployment} has {usable} usable samples. An estimate of the shift needs "
                f"{_FEWEST_DEPLOYMENT_ROWS} at the very least, and a few hundred are better."
            )


def _layout(inputs: str) -> list[tuple[str, list[str] | None]]:
    """What each of a table's inputs stands for."""
    return [(name_key(column["name"]), column.get("values")) for column in json.loads(inputs).get("columns", [])]


def _stamps(path: Path) -> Hashable:
    """What changes when the file, or any file in the folder, does."""
    files = files_in(path.absolute()) if path.is_dir() else [path.absolute()] * path.exists()
    return tuple((str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files)
