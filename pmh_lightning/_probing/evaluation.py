"""Callbacks that step in when validation or testing calls the encoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from pmh_lightning._engine import (
    Handler,
    Interceptor,
    Names,
    Observations,
    Plan,
    StepCallback,
    applying,
    without_fused_transformers,
)
from pmh_lightning._probing.perturbation import interceptor_for, perturbing
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.randomness import generator_for


class EvaluationCallback(StepCallback, ABC):
    """``nuisance`` says where δ is added, if it names places of its own."""

    #: Whether the handler gets a step's first call of the encoder alone.
    _first_call_only = False

    def __init__(self, nuisance: Nuisance, names: Names) -> None:
        super().__init__()
        self.nuisance, self._names = nuisance, names
        self._interceptor: Interceptor | None = None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._interceptor = None

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if (handler := self._handler(trainer, batch, batch_idx, dataloader_idx)) is not None:
            name = "test_step" if trainer.testing else "predict_step" if trainer.predicting else "validation_step"
            self._wrap_step(trainer, name, partial(self._step, self._interceptor_of(pl_module), name, handler))

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._unwrap_step()

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end

    @abstractmethod
    def _handler(self, trainer: Trainer, batch: Any, batch_idx: int, dataloader_idx: int) -> Handler | None:
        """What is done with this batch's calls of the encoder, if anything."""

    def _approve(self, plan: Plan, observations: Observations) -> str | None:
        """A subclass may take note of the plan here, or refuse it."""
        return None

    def _interceptor_of(self, module: nn.Module) -> Interceptor:
        if self._interceptor is None:
            self._interceptor = interceptor_for(self.nuisance, module, self._names, self._approve, needs_gradient=False)
        return self._interceptor

    def _step(self, interceptor: Interceptor, name: str, handler: Handler, step: Callable[..., Any], *args: Any) -> Any:
        with without_fused_transformers(), interceptor.intercepting(handler, first_call_only=self._first_call_only):
            output = step(*args)
        interceptor.require_found(name)
        return output


class DeploymentShift(EvaluationCallback):
    """Perturbs every sample that the encoder sees in the first loader. The noise depends on the seed alone."""

    def __init__(self, shift: Nuisance, names: Names, seed: int) -> None:
        super().__init__(shift, (names[0], None, names[2]))
        self._seed = seed

    on_predict_batch_start = EvaluationCallback.on_validation_batch_start
    on_predict_batch_end = EvaluationCallback.on_validation_batch_end

    def _handler(self, trainer: Trainer, batch: Any, batch_idx: int, dataloader_idx: int) -> Handler | None:
        if batch_idx == 0:
            self._generator = generator_for(trainer.lightning_module.device, self._seed, "shift")
        return None if dataloader_idx else applying(perturbing(self.nuisance, self._generator))
