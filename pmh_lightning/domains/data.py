"""How the samples of a source and a deployment are split and served, whatever the samples are."""

import hashlib
import json
import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pmh_lightning._storage.formats import require_known_format
from pmh_lightning._storage.migrations.data import STATE_FORMAT, todays_state
from pmh_lightning.arms.arm import DirectArm
from pmh_lightning.arms.samples import Labelled, Samples, Splits
from pmh_lightning.bases import SplitDataModule
from pmh_lightning.domains.labels import has_label, label_shift, unlabelled
from pmh_lightning.domains.listing import files_in
from pmh_lightning.domains.reading import Reading
from pmh_lightning.domains.splitting import SplitReading, Splitter
from pmh_lightning.errors import DataWarning, PMHError, note, require_number

#: What the last reading was of, what it gave, and what it warned of. Each run of a study makes its own DataModule.
_last_read: dict[Hashable, tuple[SplitReading, list[warnings.WarningMessage]]] = {}


class TwoDomains(SplitDataModule, ABC):
    """The base class of a source and a deployment, which it splits and serves. It is all that a study knows of them.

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
    _prepared: SplitReading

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
        self._splitter = Splitter(self.source, self.deployment, pool_share, train_share)
        self._safeguards = safeguards
        self._frozen: dict[str, Any] | None = None
        self._stage: str | None = None

    @abstractmethod
    def options(self) -> object:
        """Those of the subclass that bear on what ``read`` gives."""

    @abstractmethod
    def read(self) -> Reading: ...

    @abstractmethod
    def read_frozen(self, inputs: dict[str, Any]) -> Dataset[Any]:
        """The deployment's samples under the preprocessing that a checkpoint was trained with."""

    @abstractmethod
    def arms(self) -> Sequence[DirectArm]:
        """Those that need no Trainer, which a study of this data adds to its own."""

    @abstractmethod
    def sizes(self) -> dict[str, Any]:
        """What a network must know of the prepared data, under the names of its hyperparameters."""

    @property
    def is_quantity(self) -> bool:
        return self.classes is None

    @property
    def has_deployment_labels(self) -> bool:
        self.prepare("fit")
        return bool(self._prepared.scored)

    @property
    def reading(self) -> Reading:
        return self._prepared.reading

    def setup(self, stage: str) -> None:
        # A Trainer loads its checkpoint after this. If that holds the preprocessing, predictions need no source.
        if stage != "predict" or self.trainer is None:
            self.prepare(stage)

    def prepare(self, stage: str) -> None:
        if self._stage in ("fit", stage):
            return
        is_predicting = stage == "predict"
        if not is_predicting and self.source.resolve() == self.deployment.resolve():
            raise PMHError(
                "the source and the deployment are the same, so there is no shift. Give two different sets of data."
            )
        files = tuple(map(_stamps, (self.source, self.deployment, *self.pairs)))
        key = type(self), files, repr((self.options(), self._frozen)), self._splitter, is_predicting
        if key not in _last_read:
            _last_read.clear()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", DataWarning)
                _last_read[key] = self._splitter.split(self.read(), self._frozen, is_predicting), caught
        self._prepared, caught = _last_read[key]
        for warning in caught:
            warnings.warn(warning.message, stacklevel=2)
        self._make_data_sets()
        self._stage = "predict" if is_predicting else "fit"

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        scored = self._prepared.scored
        return {"deployment": self._of_deployment(scored[dataset is self.test_set])} if scored else {}

    def predict_dataloader(self) -> DataLoader[Any]:
        if self._frozen is not None and self._stage != "fit":
            return self._loader(self.read_frozen(self._frozen))
        self.prepare("predict")
        labels = self.reading.labels.deployment
        return self._loader(self.reading.dataset("deployment", torch.arange(len(labels)), labels))

    def state_dict(self) -> dict[str, Any]:
        self.prepare("fit")
        return {"format": STATE_FORMAT, "inputs": json.dumps(self.reading.inputs()), "safeguards": self._safeguards}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The data is then encoded as it was for the checkpoint, whatever the source holds now."""
        require_known_format("data", state_dict, STATE_FORMAT)
        inputs = json.loads(todays_state(state_dict)["inputs"])
        if self._stage != "fit":
            self._frozen = inputs
        elif inputs != self.reading.inputs():
            note(
                f"{self.source} is not read as it was for the checkpoint, whose preprocessing is used. If it has other "
                "rows now, some that are scored may have been trained on."
            )
            self._frozen, self._stage = inputs, None
            self.prepare("fit")

    def splits(self) -> Splits:
        """The samples in memory, for the arms that need no Trainer. They learn from those that the networks do."""
        self.prepare("fit")
        prepared, reading = self._prepared, self.reading
        source, deployment = reading.values("source"), reading.values("deployment")

        def scored(rows: Tensor, place: int) -> dict[str, Labelled]:
            found = {"clean": (source[rows], reading.labels.source[rows])}
            if prepared.scored:
                found["shifted"] = deployment[prepared.scored[place]], prepared.labels[prepared.scored[place]]
            return found

        x, y = deployment[prepared.pool], prepared.labels[prepared.pool]
        training = Samples(
            source=(source[prepared.train], reading.labels.source[prepared.train]),
            labelled=(x[has_label(y)], y[has_label(y)]),
            unlabelled=x[~has_label(y)],
            classes=None if self.classes is None else len(self.classes),
            pairs=(reading.values("source_pairs"), reading.values("deployment_pairs")) if reading.pairs else None,
        )
        return Splits(training, scored(prepared.val, 0), scored(prepared.test, 1), deployment)

    def shift(self) -> dict[str, Any]:
        """How the deployment differs from the source, as JSON."""
        return self.reading.shift() | label_shift(self.reading.labels)

    def digest(self) -> str:
        """What changes when any sample or label does."""
        labels = self.reading.labels
        content = [self.reading.digest(), self.classes, labels.source.tolist(), labels.deployment.tolist()]
        return hashlib.sha256(json.dumps([*content, self.reading.groups.source.tolist()]).encode()).hexdigest()

    def _of_deployment(self, rows: Tensor) -> Dataset[Any]:
        return self.reading.dataset("deployment", rows, self._prepared.labels[rows])

    def _make_data_sets(self) -> None:
        prepared, reading, labels = self._prepared, self.reading, self.reading.labels
        self.classes, self.quantity = labels.classes, None
        if labels.classes is None:
            trained = labels.source[prepared.train]
            self.quantity = [float(trained.mean()), float(trained.std()) or 1.0]
        self.train_set, self.val_set, self.test_set = (
            reading.dataset("source", rows, labels.source[rows])
            for rows in (prepared.train, prepared.val, prepared.test)
        )
        self.target_set = self._of_deployment(prepared.pool)
        self.labelled_set = self._of_deployment(prepared.pool[has_label(prepared.labels[prepared.pool])])
        self.source_pairs = self.deployment_pairs = None
        if reading.pairs:
            rows, none = torch.arange(reading.pairs), unlabelled(reading.pairs, labels.source)
            self.source_pairs = reading.dataset("source_pairs", rows, none)
            self.deployment_pairs = reading.dataset("deployment_pairs", rows, none)


def _stamps(path: Path) -> Hashable:
    """What changes when the file, or any file in the folder, does."""
    files = files_in(path) if path.is_dir() else [path] if path.exists() else []
    statuses = {str(file.absolute()): file.stat() for file in files}
    return tuple((name, status.st_size, status.st_mtime_ns) for name, status in statuses.items())
