from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from pmh_lightning._core.namespaces import EitherCallback
from pmh_lightning.callbacks.patching import Patch
from pmh_lightning.errors import PMHError

_SHARDING_STRATEGIES = {
    "FSDPStrategy": "FSDP",
    "XLAFSDPStrategy": "FSDP",
    "ModelParallelStrategy": "ModelParallelStrategy (FSDP2 and tensor parallelism)",
    "DeepSpeedStrategy": "DeepSpeed",
}


class StepCallback(EitherCallback):
    """A callback that wraps the module's step.

    Between the batch's start and end the wrapper waits on the strategy, and it is on the module only while the step
    runs. Other callbacks can thus copy, pickle or export the module in any hook.
    """

    def __init__(self) -> None:
        self._wrapper = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for kind in type(trainer.strategy).__mro__:
            if kind.__name__ in _SHARDING_STRATEGIES:
                raise PMHError(
                    f"{type(self).__name__} does not support {_SHARDING_STRATEGIES[kind.__name__]}: sharded parameters "
                    "are gathered in an order that a second, partial pass would upset. Use strategy='ddp'."
                )

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._unwrap_step()

    def _wrap_step(self, trainer: Trainer, name: str, wrapper: Callable[..., Any]) -> None:
        """Until ``_unwrap_step``, the module's method ``name`` runs as ``wrapper(method, *args)``."""
        self._unwrap_step()
        self._wrapper.enter_context(Patch(trainer.strategy, name, partial(_with_wrapper, trainer, name, wrapper)))

    def _unwrap_step(self) -> None:
        self._wrapper.close()

    def _position(self, trainer: Trainer) -> int:
        """How many callbacks of this kind come before this one."""
        return [c for c in trainer.callbacks if isinstance(c, type(self))].index(self)  # type: ignore[attr-defined]


def require_known_format(owner: str, state: dict[str, Any], newest: int) -> None:
    if state["format"] > newest:
        raise PMHError(f"The checkpoint's {owner} state has format {state['format']}. Upgrade pmh-lightning.")


def _with_wrapper(
    trainer: Trainer, name: str, wrapper: Callable[..., Any], strategy_step: Callable[..., Any], *args: Any
) -> Any:
    # Inside the strategy's step, so that autocast and DDP cover the wrapper, and before the loss is scaled.
    with Patch(trainer.lightning_module, name, wrapper):
        return strategy_step(*args)
