"""What the engine and its clients need to know of the loop that trains a model, and Lightning's answers."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from pmh_lightning._batches.loaders import Indexed, named_source
from pmh_lightning._batches.reading import Rows
from pmh_lightning._compat import before_batch_transfer
from pmh_lightning._engine.layers.sharding import inside_root
from pmh_lightning._engine.patching import Patch


class Loop(ABC):
    """A view of a running loop. Its step is the user's function from a batch to a loss."""

    #: The user's model, without the wrappers of DDP or Fabric.
    module: nn.Module
    #: What messages call the step.
    step_name: str
    #: Whether the step returns its loss. Otherwise it hands losses to the module's ``manual_backward``.
    returns_loss = True
    #: Whether the step takes a batch, and so can be run on others.
    takes_batches = True

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @property
    @abstractmethod
    def world_size(self) -> int: ...

    @property
    @abstractmethod
    def epoch(self) -> int: ...

    @property
    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]: ...

    @property
    @abstractmethod
    def train_loader(self) -> Any: ...

    @abstractmethod
    def steps_taken(self, batches: int) -> int:
        """The optimiser steps that have been taken, once this many batches have gone before."""

    @abstractmethod
    def total_steps(self) -> int | None:
        """The length of training in the same unit, if it is known."""

    @abstractmethod
    def broadcast(self, value: Any) -> Any:
        """The first rank's ``value``."""

    @abstractmethod
    def summed(self, x: Tensor) -> Tensor:
        """The sum of every rank's ``x``, which it may overwrite."""

    @abstractmethod
    def named_source(self, argument: str, given: Rows) -> Rows:
        """The data that the user gave as ``argument``, or that they named there."""

    @abstractmethod
    def prepared(self, batch: Any) -> Any:
        """A batch from a loader, as the step would get it."""

    @abstractmethod
    def bare_step(self, batch_idx: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The step as no client has wrapped it, and the arguments that follow the batch."""

    @abstractmethod
    def around_bare_step(self) -> AbstractContextManager[Any]:
        """The context in which that step computes as it does in training, but does not talk to other ranks."""

    def catching_backward(self, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
        """Inside the block, a loss that the step hands to ``manual_backward`` goes to ``wrapper(backward, loss)``."""
        return nullcontext() if self.returns_loss else Patch(self.module, "manual_backward", wrapper)

    def muted(self) -> AbstractContextManager[Any]:
        """Inside the block, the step cannot reach the loop's loggers or schedulers, nor stop it."""
        return nullcontext()

    def training_rows(self) -> Indexed | None:
        """None unless training reads one DataLoader over an indexed data set."""
        loader = self.train_loader
        return Indexed.of("train", loader) if isinstance(loader, DataLoader) else None


class LightningLoop(Loop):
    step_name = "training_step"

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.returns_loss = trainer.lightning_module.automatic_optimization
        self.takes_batches = (
            "dataloader_iter" not in inspect.signature(trainer.lightning_module.training_step).parameters
        )

    @property
    def device(self) -> torch.device:
        return self.trainer.lightning_module.device

    @property
    def rank(self) -> int:
        return self.trainer.global_rank

    @property
    def world_size(self) -> int:
        return self.trainer.world_size

    @property
    def epoch(self) -> int:
        return self.trainer.current_epoch

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self.trainer.optimizers

    @property
    def train_loader(self) -> Any:
        return self.trainer.train_dataloader

    def steps_taken(self, batches: int) -> int:
        """Under manual optimisation a batch may take several optimiser steps, so batches are counted."""
        return self.trainer.global_step if self.returns_loss else batches

    def total_steps(self) -> int | None:
        trainer = self.trainer
        total = trainer.estimated_stepping_batches
        if not self.returns_loss and trainer.max_steps > 0:
            total = min(total, math.ceil(trainer.max_steps / max(len(trainer.optimizers), 1)))
        return int(total) if 0 <= total < math.inf else None

    def broadcast(self, value: Any) -> Any:
        return self.trainer.strategy.broadcast(value)

    def summed(self, x: Tensor) -> Tensor:
        return self.trainer.strategy.reduce(x, reduce_op="sum")

    def named_source(self, argument: str, given: Rows) -> Rows:
        return named_source(self.trainer, argument, given)

    def prepared(self, batch: Any) -> Any:
        batch = self.trainer.precision_plugin.convert_input(batch)
        return self.trainer.strategy.batch_to_device(before_batch_transfer(self.module, batch))

    def bare_step(self, batch_idx: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        step = self.trainer.lightning_module.training_step
        takes_index = is_param_in_hook_signature(step, "batch_idx", min_args=2)
        return inside_root(self.trainer, step), (batch_idx,) if takes_index else ()

    def around_bare_step(self) -> AbstractContextManager[Any]:
        return self.trainer.precision_plugin.train_step_context()

    @contextmanager
    def muted(self) -> Iterator[None]:
        trainer = self.trainer
        with ExitStack() as undo:
            for config in trainer.lr_scheduler_configs:
                undo.enter_context(Patch(config.scheduler, "step", lambda *args, **kwargs: None))
            undo.callback(setattr, trainer, "loggers", trainer.loggers)
            undo.callback(setattr, trainer, "should_stop", trainer.should_stop)
            trainer.loggers = [_Silence()] if trainer.loggers else []  # type: ignore[list-item]
            yield


class _Silence:
    """Stands in for a logger and for all that is reached through it."""

    def __getattr__(self, name: str) -> "_Silence":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Silence":
        return self
