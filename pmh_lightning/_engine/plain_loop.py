"""A loop that is not Lightning's: the user's own, Fabric's, or another library's trainer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.fabric import is_wrapped
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from pmh_lightning._batches.reading import Rows
from pmh_lightning._compat import FABRIC_BACKWARD_CHECK, uncompiled
from pmh_lightning._engine.layers.sharding import is_sharded
from pmh_lightning._engine.loop import Loop
from pmh_lightning._engine.patching import Patch
from pmh_lightning.errors import PMHError


class PlainLoop(Loop):
    """Its owner sets ``step`` and ``current_epoch`` before each batch.

    Args:
        model: The model as the step calls it, which may be inside the wrappers of DDP, Fabric and ``torch.compile``.
        total_steps: The number of optimiser steps that training takes, if it is known.
        steps_taken: From the number of batches that have gone before to the number of optimiser steps.
        loader: The training data, if estimates may draw from it.
        optimizers: Those that are known to train the model.
    """

    step_name = "compute_loss"

    def __init__(
        self,
        model: nn.Module,
        total_steps: int | None,
        steps_taken: Callable[[int], int],
        loader: Any = None,
        optimizers: Sequence[Optimizer] = (),
    ) -> None:
        if any(isinstance(module, nn.DataParallel) for module in model.modules()):
            raise PMHError(
                "`model`: DataParallel runs copies of the model in threads, where the encoder's call cannot be caught. "
                "Launch one process for each device, as `torchrun` does, or make only one device visible."
            )
        if is_sharded(model):
            raise PMHError(
                "`model`: a sharded model is supported only under Lightning's Trainer. Use PMHCallback there, or DDP."
            )
        self._wrapped, self.module = model, _unwrapped(model)
        self._total_steps, self._steps_taken = total_steps, steps_taken
        self._loader, self._optimizers = loader, optimizers
        self.step: Callable[[Any], Any] | None = None
        self.current_epoch = 0

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @property
    def rank(self) -> int:
        return distributed.get_rank() if distributed.is_initialized() else 0

    @property
    def world_size(self) -> int:
        return distributed.get_world_size() if distributed.is_initialized() else 1

    @property
    def epoch(self) -> int:
        return self.current_epoch

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self._optimizers

    @property
    def train_loader(self) -> Any:
        return self._loader

    def steps_taken(self, batches: int) -> int:
        return self._steps_taken(batches)

    def total_steps(self) -> int | None:
        return self._total_steps

    def broadcast(self, value: Any) -> Any:
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values, src=0)
        return values[0]

    def summed(self, x: Tensor) -> Tensor:
        if self.world_size > 1:
            distributed.all_reduce(x)
        return x

    def named_source(self, argument: str, given: Rows) -> Rows:
        if isinstance(given, str) and "." not in given:
            raise PMHError(
                f"`{argument}`: {given!r} is a name, but only Lightning's Trainer has a DataModule to look it up in. "
                "Pass the data itself."
            )
        return given

    def prepared(self, batch: Any) -> Any:
        return move_data_to_device(batch, self.device)

    def bare_step(self, batch_idx: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        assert self.step is not None
        return self.step, ()

    @contextmanager
    def around_bare_step(self) -> Iterator[None]:
        with ExitStack() as patches:
            for module in self._wrapped.modules():
                if isinstance(module, DistributedDataParallel):  # it would wait for a backward pass on every rank
                    patches.enter_context(Patch(module, "forward", partial(_run_instead, module.module)))
                elif is_wrapped(module):
                    patches.enter_context(Patch(module, FABRIC_BACKWARD_CHECK, lambda check, tensor: tensor))
            yield


def _unwrapped(model: Any) -> nn.Module:
    model = uncompiled(model)
    return _unwrapped(model.module) if is_wrapped(model) or isinstance(model, DistributedDataParallel) else model


def _run_instead(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)
