from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torchmetrics import MetricCollection


def shift_names(trainer: Trainer) -> list[str]:
    """Of the loaders that are being scored, after the clean one."""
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
