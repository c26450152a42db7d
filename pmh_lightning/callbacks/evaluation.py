"""Callbacks that step in when validation or testing calls the encoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from pmh_lightning._core.randomness import generator_for
from pmh_lightning.callbacks.base import StepCallback
from pmh_lightning.callbacks.injection import injected, perturbing
from pmh_lightning.callbacks.plan import Plan
from pmh_lightning.callbacks.probe import Findings
from pmh_lightning.callbacks.selection import Selection
from pmh_lightning.callbacks.watcher import EncoderWatcher, Handler
from pmh_lightning.nuisance import Nuisance

#: The encoder, layers and inject, as the user named them.
Names = tuple[str | None, str | Sequence[str] | None, str | None]


class EvaluationCallback(StepCallback, ABC):
    """``nuisance`` says where δ is added, if it names places of its own."""

    def __init__(self, nuisance: Nuisance, names: Names) -> None:
        super().__init__()
        self.nuisance, self._names = nuisance, names
        self._watcher: EncoderWatcher | None = None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._watcher = None

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if (handler := self._handler(trainer, batch, batch_idx, dataloader_idx)) is not None:
            name = "test_step" if trainer.testing else "predict_step" if trainer.predicting else "validation_step"
            self._wrap_step(trainer, name, partial(self._step, self._watcher_of(pl_module), name, handler))

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._unwrap_step()

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end

    @abstractmethod
    def _handler(self, trainer: Trainer, batch: Any, batch_idx: int, dataloader_idx: int) -> Handler | None:
        """What is done with this batch's calls of the encoder, if anything."""

    def _approve(self, plan: Plan, findings: Findings) -> None:
        findings.check(self.nuisance, plan)

    def _watcher_of(self, module: nn.Module) -> EncoderWatcher:
        if self._watcher is None:
            selection = Selection(module, *self._names, self.nuisance)
            self._watcher = EncoderWatcher(selection, self._approve, needs_gradient=False)
        return self._watcher

    def _step(self, watcher: EncoderWatcher, name: str, handler: Handler, step: Callable[..., Any], *args: Any) -> Any:
        with _without_fused_transformers(), watcher.watching(handler):
            output = step(*args)
        watcher.require_found(name)
        return output


class DeploymentShift(EvaluationCallback):
    """Perturbs every row that the encoder sees in the first loader. The noise depends on the seed alone."""

    def __init__(self, shift: Nuisance, names: Names, seed: int) -> None:
        super().__init__(shift, (names[0], None, names[2]))
        self._seed = seed

    on_predict_batch_start = EvaluationCallback.on_validation_batch_start
    on_predict_batch_end = EvaluationCallback.on_validation_batch_end

    def _handler(self, trainer: Trainer, batch: Any, batch_idx: int, dataloader_idx: int) -> Handler | None:
        if batch_idx == 0:
            self._generator = generator_for(trainer.lightning_module.device, self._seed, "shift")
        return None if dataloader_idx else partial(injected, edit=perturbing(self.nuisance, self._generator))


@contextmanager
def _without_fused_transformers() -> Iterator[None]:
    """In eval mode, torch's transformer layers would skip their submodules, and drop padding in nested tensors."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
