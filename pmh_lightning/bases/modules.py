"""Modules that are scored on clean data and under shifts. They know nothing of PMH."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy


def shift_names(trainer: Trainer) -> list[str]:
    """Name the shifts that are being scored.

    Args:
        trainer: The Trainer, while it validates or tests.

    Returns:
        The names of its loaders after the first, which is the clean one.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> shift_names(Trainer(logger=False))
        []
    """
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    return list(loaders)[1:] if isinstance(loaders, Mapping) else []


class ScoredModule(LightningModule, ABC):
    """The base class of modules that are scored on clean data and under each of the data's shifts.

    A subclass writes ``make_metrics`` and ``update_metrics``. Each score is logged as ``test/NAME`` for the first
    loader, which is clean, and as ``test/NAME/SHIFT`` for the others. Validation does the same under ``val/``.

    Example:
        >>> from torchmetrics import MeanAbsoluteError
        >>> class Regressor(ScoredModule):
        ...     def make_metrics(self):
        ...         return MetricCollection({"mae": MeanAbsoluteError()})
        ...     def update_metrics(self, metrics, batch):
        ...         metrics.update(self(batch[0]), batch[1])
        >>> list(Regressor().make_metrics())
        ['mae']
    """

    @abstractmethod
    def make_metrics(self) -> MetricCollection:
        """Make the metrics for one loader. It is called for each loader when validation or testing starts.

        Returns:
            New metrics, by the names that they are logged under.
        """

    @abstractmethod
    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None:
        """Run the model on a batch, and add its predictions to the metrics.

        Args:
            metrics: The metrics that ``make_metrics`` made for the batch's loader.
            batch: The validation or test batch.
        """

    def on_validation_epoch_start(self) -> None:
        suffixes = ["", *(f"/{shift}" for shift in shift_names(self.trainer))]
        self._scores = [(suffix, self.make_metrics().to(self.device)) for suffix in suffixes]

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.update_metrics(self._scores[dataloader_idx][1], batch)

    def on_validation_epoch_end(self) -> None:
        stage = "test" if self.trainer.testing else "val"
        for suffix, metrics in self._scores:
            # The metrics have joined the ranks already; the mean only keeps Lightning from advising a sync.
            values = {f"{stage}/{name}{suffix}": value for name, value in metrics.compute().items()}
            for position, (name, value) in enumerate(values.items()):
                self.log(name, value, prog_bar=not suffix and (position == 0 or len(values) <= 3), sync_dist=True)
        self._scores = []

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end


class Classifier(ScoredModule):
    """A classifier of a backbone and a linear head, trained by cross-entropy and scored by ``accuracy``.

    A batch starts with the inputs and their classes. A subclass adds ``configure_optimizers``.

    Args:
        backbone: The module from a batch of inputs to features of shape ``(batch, features)``.
        features: The number of features that the backbone gives.
        classes: The number of classes.

    Example:
        >>> import torch
        >>> Classifier(nn.Linear(4, 8), features=8, classes=3)(torch.zeros(2, 4)).shape
        torch.Size([2, 3])
    """

    def __init__(self, backbone: nn.Module, features: int, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(features, classes)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the logits of a batch.

        Args:
            x: The inputs, of shape ``(batch, ...)``.

        Returns:
            The logits, of shape ``(batch, classes)``.
        """
        return self.head(self.backbone(x))

    def training_step(self, batch: Any) -> Tensor:
        x, y = batch[:2]
        loss = F.cross_entropy(self(x), y)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def make_metrics(self) -> MetricCollection:
        accuracy = MulticlassAccuracy(self.head.out_features, average="micro", validate_args=False)
        return MetricCollection({"accuracy": accuracy})

    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None:
        x, y = batch[:2]
        metrics.update(self(x), y)

    def predict_step(self, batch: Any) -> Tensor:
        return self(batch[0]).argmax(dim=1)
