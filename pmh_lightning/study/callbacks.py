"""The callbacks that a study adds to the user's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from pmh_lightning.callbacks import GeometryMonitor
from pmh_lightning.callbacks.base import StepCallback
from pmh_lightning.callbacks.injection import injected, perturbing
from pmh_lightning.callbacks.selection import Selection
from pmh_lightning.callbacks.watcher import EncoderWatcher
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.randomness import generator_for


class WholeSetMonitor(GeometryMonitor):
    """In a study every rank evaluates every row, so that the score needs no syncing by the user's module."""

    _is_sharded = False
    _most_loaders = 1


class DeploymentShift(StepCallback):
    """Perturbs every row that the encoder sees in evaluation. The noise depends on the seed alone, not on the arm."""

    def __init__(self, shift: Nuisance, encoder: str | None, inject: str | None, seed: int) -> None:
        super().__init__()
        self._shift, self._encoder, self._inject, self._seed = shift, encoder, inject, seed

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        selection = Selection(pl_module, self._encoder, None, self._inject, self._shift)
        self._watcher = EncoderWatcher(selection, lambda plan, findings: None, needs_gradient=False)
        self._generator = generator_for(pl_module.device, self._seed, "shift")

    def on_validation_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        name = "test_step" if trainer.testing else "validation_step"
        self._wrap_step(trainer, name, partial(self._step, name))

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._unwrap_step()

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end

    def _step(self, name: str, step: Callable[..., Any], *args: Any) -> Any:
        with self._watcher.watching(partial(injected, edit=perturbing(self._shift, self._generator))):
            output = step(*args)
        self._watcher.require_found(name)
        return output


class Supervisor(StepCallback):
    """Reports progress, and ends a run that has diverged or, if it is a trial, that has taken its one step."""

    def __init__(self, report: Callable[[float], None] | None, is_trial: bool) -> None:
        super().__init__()
        self._report, self._is_trial = report, is_trial

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._is_trial:
            trainer.should_stop = True
        elif self._report is not None and (total := trainer.estimated_stepping_batches) > 0:
            self._report(trainer.global_step / total)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if has_diverged(pl_module):  # the ranks share their parameters, so they agree
            trainer.should_stop = True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_report": None}  # a spawned process has no progress display


def has_diverged(module: nn.Module) -> bool:
    return not all(parameter.isfinite().all() for parameter in module.parameters())
