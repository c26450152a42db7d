from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from pmh_lightning._engine.layers.sharding import check_strategy
from pmh_lightning._engine.patching import Patch
from pmh_lightning._namespaces import EitherCallback
from pmh_lightning.errors import PMHError


class StepCallback(EitherCallback):
    """A callback that wraps the module's step.

    Between the batch's start and end the wrapper waits on the strategy, and it is on the module only while the step
    runs. Other callbacks can thus copy, pickle or export the module in any hook.
    """

    _takes_fsdp = False

    def __init__(self) -> None:
        self._wrapper = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        check_strategy(trainer, type(self).__name__, takes_fsdp=self._takes_fsdp)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._unwrap_step()

    def on_after_setup(self, **from_fabric: Any) -> NoReturn:
        """Refuse to be a callback of Fabric, which never shows its callbacks a training step.

        Args:
            from_fabric: What Fabric passes to this hook.

        Returns:
            Nothing, since it always raises.
        """
        raise PMHError(
            f"{type(self).__name__} would do nothing as a callback of Fabric, which never shows it a training step. "
            "For PMH in a loop of your own, call `pmh_lightning.PMH(model, nuisance, steps=...).loss` on each batch."
        )

    # Fabric calls the first hook in ``setup`` but not in ``setup_module``, and this one after every optimiser step.
    on_after_optimizer_step = on_after_setup

    def _wrap_step(self, trainer: Trainer, name: str, wrapper: Callable[..., Any]) -> None:
        """Until ``_unwrap_step``, the module's method ``name`` runs as ``wrapper(method, *args)``."""
        self._unwrap_step()
        self._wrapper.enter_context(Patch(trainer.strategy, name, partial(_with_wrapper, trainer, name, wrapper)))

    def _unwrap_step(self) -> None:
        self._wrapper.close()

    def _position(self, trainer: Trainer) -> int:
        """How many callbacks of this kind come before this one."""
        return [c for c in trainer.callbacks if isinstance(c, type(self))].index(self)  # type: ignore[attr-defined]


def loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) else None


def with_loss(output: Any, loss: Tensor) -> Any:
    return {**output, "loss": loss} if isinstance(output, Mapping) else loss


def _with_wrapper(
    trainer: Trainer, name: str, wrapper: Callable[..., Any], strategy_step: Callable[..., Any], *args: Any
) -> Any:
    # Inside the strategy's step, so that autocast and DDP cover the wrapper, and before the loss is scaled.
    with Patch(trainer.lightning_module, name, wrapper):
        return strategy_step(*args)
