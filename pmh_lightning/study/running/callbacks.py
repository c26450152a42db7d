"""The callbacks that a study adds to the user's."""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from pmh_lightning._engine import StepCallback
from pmh_lightning.callbacks import GeometryMonitor
from pmh_lightning.metrics import LayoutTDI

_MOST_ROWS_OF_A_CLASS = 5000
_FEWEST_PERTURBED_ROWS = 2500


class _SampledLayout(LayoutTDI):
    """All pairs of a class's samples cost the square of their number, so a large class is sampled."""

    def _table(self) -> Tensor:
        table = super()._table()
        if len(table) <= _MOST_ROWS_OF_A_CLASS:
            return table
        classes = table[:, :3].cpu().unique(dim=0, return_inverse=True)[1]  # these columns hold the label
        order = torch.randperm(len(table), generator=torch.Generator().manual_seed(0))
        by_class = order[classes[order].argsort(stable=True)].split(classes.bincount().tolist())
        return table[torch.cat([rows[:_MOST_ROWS_OF_A_CLASS] for rows in by_class]).sort().values]


class WholeSetMonitor(GeometryMonitor):
    """In a study every rank evaluates every sample, so that the score needs no syncing by the user's module."""

    _is_sharded = False
    _most_loaders = 1

    def _start_epoch(self, module: LightningModule, batch_counts: Any) -> None:
        super()._start_epoch(module, batch_counts)
        for metrics in self._metrics:
            metrics["layout_tdi"] = _SampledLayout(sync_on_compute=False).to(module.device)
        self._batches, self._stride = batch_counts[0], 0

    def _takes_second_passes(self, batch_idx: int, rows: int) -> bool:
        """They would triple the cost of a large set, whose means are settled by evenly spaced batches."""
        if not self._stride:
            self._stride = 1 if math.isinf(self._batches) else max(1, self._batches * rows // _FEWEST_PERTURBED_ROWS)
        return batch_idx % self._stride == 0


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
