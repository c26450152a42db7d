"""Any model and any data as a LightningModule with one small test loader."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Metric

from pmh_lightning.callbacks.injection import first_features
from pmh_lightning.callbacks.patching import Patch
from pmh_lightning.callbacks.sources import Indexed
from pmh_lightning.calling import call_with
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate.rows import as_columns, items, to_tensor
from pmh_lightning.estimate.signal import are_classes
from pmh_lightning.labels import count_inputs, find_labels
from pmh_lightning.nested import cloned, tensors_in
from pmh_lightning.randomness import forked, generator_for

#: From predictions and labels to the batch's mean.
Measure = Callable[[Tensor, Tensor], Any]


class Wrapped(LightningModule):
    """Calls a plain model with a tuple's first item, or with a mapping's items but its labels."""

    def __init__(self, model: nn.Module, score: Measure | bool, loss: Measure | None) -> None:
        super().__init__()
        self.model = model
        self._given = {"score": score, "loss": loss}  # in a dict, so that a Metric does not become a submodule

    def on_test_epoch_start(self) -> None:
        score = self._given["score"]
        self._metric = score.clone().to(self.device) if isinstance(score, Metric) else None
        if self._metric is not None:
            self._metric.reset()
        self._total, self._rows = 0.0, 0
        self._name: str | None = None

    def test_step(self, batch: Any) -> None:
        (outputs, labels), score = self._predicted(batch), self._given["score"]
        if labels is None or not score:
            return
        if self._metric is not None:
            self._name = type(score).__name__
            self._metric.update(outputs, labels)
            return
        measure: Any = score if callable(score) else accuracy if _are_classes(outputs, labels) else mse
        self._name = getattr(measure, "__name__", type(measure).__name__).strip("<>")
        mean = float(torch.as_tensor(measure(outputs, labels)).double().mean())
        self._total, self._rows = self._total + mean * len(labels), self._rows + len(labels)

    def on_test_epoch_end(self) -> None:
        if self._name is not None:
            self.log(self._name, self._total / self._rows if self._metric is None else self._metric.compute())

    def training_step(self, batch: Any) -> Tensor:
        """What the attacks climb."""
        (outputs, labels), loss = self._predicted(batch), self._given["loss"]
        assert labels is not None
        if callable(loss):
            return loss(outputs, labels).mean()
        if not _are_classes(outputs, labels):
            return mse(outputs, labels)
        return F.cross_entropy(_as_logits(outputs), labels.flatten().long())

    def _predicted(self, batch: Any) -> tuple[Tensor, Tensor | None]:
        labels = find_labels(batch)
        if (count := count_inputs(batch)) > 1:
            return first_features(self.model(*batch[:count]), "the model's output")[1], labels
        if isinstance(batch, Mapping):
            inputs = {name: value for name, value in batch.items() if value is not labels}
        else:
            inputs = batch[0] if isinstance(batch, tuple | list) else batch
        if isinstance(inputs, Mapping) and len(inputs) == 1:
            (inputs,) = inputs.values()
        return first_features(call_with(self.model, inputs), "the model's output")[1], labels


def accuracy(outputs: Tensor, labels: Tensor) -> Tensor:
    logits = _as_logits(outputs)
    if labels.max() >= logits.shape[1]:
        raise PMHError(
            f"score: there is a class {int(labels.max())}, but the model has {logits.shape[1]} outputs. Give a score."
        )
    return (logits.argmax(dim=1) == labels.flatten()).float().mean()


def mse(outputs: Tensor, labels: Tensor) -> Tensor:
    if outputs.numel() != labels.numel():
        raise PMHError(
            f"score: outputs of shape {tuple(outputs.shape)} cannot be scored against labels of {tuple(labels.shape)}. "
            "Give score and loss as functions of the two, or score=False for an encoder without a head."
        )
    return F.mse_loss(outputs.float(), labels.view_as(outputs).float())


def _are_classes(outputs: Tensor, labels: Tensor) -> bool:
    return are_classes(labels) and outputs.ndim <= 2


def _as_logits(outputs: Tensor) -> Tensor:
    """A single output is the logit of class 1."""
    outputs = outputs.reshape(len(outputs), -1).float()
    return outputs if outputs.shape[1] > 1 else F.pad(outputs, (1, 0))


def as_dataset(data: Any, model: nn.Module) -> Any:
    """Arrays in the model's precision. Targets may have the inputs' shape, so two arrays are never two batches."""
    is_pair = isinstance(data, tuple) and len(data) == 2 and all(isinstance(x, Tensor | np.ndarray) for x in data)
    if is_pair and data[0].shape == data[1].shape:
        columns = data
    elif (columns := as_columns("data", data)) is None:
        return data
    dtype = torch.promote_types(next(model.parameters(), torch.empty(0)).dtype, torch.float32)
    tensors = (to_tensor("data", column) for column in columns)
    return TensorDataset(*(x.to(dtype) if x.dtype == torch.float64 else x for x in tensors))


class Sample:
    """Up to ``rows`` rows from all over the data, read once, so that every test sees the same. None is all of it."""

    def __init__(self, rows: int | None, seed: int) -> None:
        self._rows, self._seed = rows, seed
        self._batches: list[Any] = []

    def of(self, loaders: Any) -> Any:
        """The first of several loaders is the clean one."""
        if isinstance(loaders, Mapping):
            loaders = next(iter(loaders.values()))
        elif isinstance(loaders, list) and loaders and isinstance(loaders[0], DataLoader):
            loaders = loaders[0]
        if self._rows is None and isinstance(loaders, DataLoader):
            return loaders
        if not self._batches:
            with forked(torch.device("cpu"), self._seed):
                self._batches = self._read(loaders)
        if not self._batches:
            raise PMHError("data: it holds no rows. Give a DataLoader, or a DataModule with test data.")
        return self

    @contextmanager
    def standing_in(self, owner: object) -> Iterator[None]:
        """For the ``test_dataloader`` of a DataModule or a module, whose other hooks still run."""
        with Patch(owner, "test_dataloader", lambda own: self if self._batches else self.of(own())):
            yield

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        """Copies, since a step may change its batch in place."""
        return (cloned(batch) for batch in self._batches)

    def _read(self, source: Any) -> list[Any]:
        indexed = Indexed.of("data", source)
        if indexed is not None and self._rows is not None and len(indexed.dataset) > self._rows:
            return list(indexed.sample(self._rows, generator_for("cpu", self._seed, "sample")))
        batches, rows = [], 0
        for batch in items("data", source):
            batches.append(batch)
            rows += sum(len(tensor) for _, tensor in itertools.islice(tensors_in(batch), 1))
            if indexed is None and self._rows is not None and rows >= self._rows:
                break
        return batches
