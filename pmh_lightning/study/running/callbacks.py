"""The callbacks that a study adds to the user's."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from pmh_lightning._engine import StepCallback
from pmh_lightning.callbacks import GeometryMonitor


class WholeSetMonitor(GeometryMonitor):
    """In a study every rank evaluates every row, so that the score needs no syncing by the user's module."""

    _is_sharded = False
    _most_loaders = 1


class Supervisor(StepCallback):
    """Reports progress, and ends a run that has diverged or that has taken ``most_batches``."""

    def __init__(self, report: Callable[[float], None] | None, most_batches: int | None) -> None:
        super().__init__()
        self._report, self._batches_left = report, most_batches

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._batches_left is not None:
            self._batches_left -= 1
            trainer.should_stop |= self._batches_left <= 0
        elif self._report is not None and (total := trainer.estimated_stepping_batches) > 0:
            self._report(trainer.global_step / total)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if has_diverged(pl_module):  # the ranks share their parameters, so they agree
            trainer.should_stop = True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_report": None}  # a spawned process has no progress display


def has_diverged(module: nn.Module) -> bool:
    return not all(parameter.isfinite().all() for parameter in module.parameters())
