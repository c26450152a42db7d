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
    """Logs each score as ``test/NAME`` for the first loader, which is clean, and ``test/NAME/SHIFT`` for the others.

    Validation does the same under ``val/``.
    """

    @abstractmethod
    def make_metrics(self) -> MetricCollection:
        """New metrics for one loader."""

    @abstractmethod
    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None: ...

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
