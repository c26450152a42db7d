"""Any model as a LightningModule that can be scored and attacked."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric

from pmh_lightning._batches.calling import call_with, inputs_and_labels
from pmh_lightning._batches.pooling import first_features
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate.signal import are_classes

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
        mean = float(torch.as_tensor(measure(outputs, labels)).cpu().double().mean())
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
        inputs, labels = inputs_and_labels(batch)
        if isinstance(inputs, Mapping) and len(inputs) == 1:
            (inputs,) = inputs.values()
        return first_features(call_with(self.model, inputs), "the model's output")[1], labels


def accuracy(outputs: Tensor, labels: Tensor) -> Tensor:
    logits = _as_logits(outputs)
    if labels.max() >= logits.shape[1]:
        raise PMHError(
            f"`score`: there is a class {int(labels.max())}, but the model has {logits.shape[1]} outputs. Pass a "
            "function of the predictions and labels as `score`."
        )
    return (logits.argmax(dim=1) == labels.flatten()).float().mean()


def mse(outputs: Tensor, labels: Tensor) -> Tensor:
    if outputs.numel() != labels.numel():
        raise PMHError(
            f"`score`: outputs of shape {tuple(outputs.shape)} cannot be scored against labels of "
            f"{tuple(labels.shape)}. Give `score` and `loss` as functions of the two, or `score=False` for an encoder "
            "without a head."
        )
    return F.mse_loss(outputs.float(), labels.view_as(outputs).float())


def _are_classes(outputs: Tensor, labels: Tensor) -> bool:
    return are_classes(labels) and outputs.ndim <= 2


def _as_logits(outputs: Tensor) -> Tensor:
    """A single output is the logit of class 1."""
    outputs = outputs.reshape(len(outputs), -1).float()
    return outputs if outputs.shape[1] > 1 else F.pad(outputs, (1, 0))
