"""FSDP keeps a share of the weights on each rank, and gathers those of one unit, such as a block, while it runs.

All ranks must therefore run the same passes, and a pass that ends early must still close the units that it is in.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn

from pmh_lightning import _compat
from pmh_lightning._engine.patching import Patch
from pmh_lightning.errors import PMHError

_STRATEGIES = ("FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")


def check_strategy(trainer: Trainer, client: str, *, takes_fsdp: bool) -> None:
    strategy: Any = trainer.strategy
    kind = next((kind.__name__ for kind in type(strategy).__mro__ if kind.__name__ in _STRATEGIES), None)
    if kind is None:
        return
    if kind == "DeepSpeedStrategy":
        raise PMHError(
            f"{client} does not support DeepSpeed, which gathers weights in an order that a second pass would upset. "
            "Use `strategy='ddp'` or, for a model that outgrows one device, ModelParallelStrategy."
        )
    if not takes_fsdp:
        raise PMHError(
            f"{client} does not support {kind}: PMHCallback is the only part of this package that trains a sharded "
            "model. Leave the others out, or use `strategy='ddp'`."
        )
    if kind == "ModelParallelStrategy" and strategy.device_mesh["tensor_parallel"].size() > 1:
        raise PMHError(
            f"{client} does not support tensor parallelism, under which a layer's features are split between ranks. "
            f"Use `ModelParallelStrategy(data_parallel_size={trainer.world_size}, tensor_parallel_size=1)`."
        )
    if kind == "FSDPStrategy" and not strategy.kwargs.get("use_orig_params"):
        raise PMHError(f"{client} needs the weights in their own layers. Pass `use_orig_params=True` to FSDPStrategy.")


def is_sharded(model: nn.Module) -> bool:
    return any(map(_compat.has_sharded_parameters, model.modules()))


def is_flattening_wrapper(module: object) -> bool:
    """Whether it is a unit of FSDP's first generation, which holds its weights as flat vectors between passes."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def units_of(model: nn.Module) -> tuple[nn.Module, ...]:
    """The submodules whose weights are gathered together, from the outside in."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return ()
    return tuple(m for m in model.modules() if isinstance(m, fsdp.FSDPModule | fsdp.FullyShardedDataParallel))


def whole_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that are not sharded."""
    modules = [module for module in model.modules() if not _compat.has_sharded_parameters(module)]
    return list({p: None for m in modules if not is_flattening_wrapper(m) for p in m.parameters(recurse=False)})


@contextmanager
def closed_afterwards(units: Iterable[nn.Module]) -> Iterator[None]:
    """End the forward pass of each unit that the block has entered and not left."""
    idle = [unit for unit in units if not _compat.is_in_sharded_forward(unit)]
    try:
        yield
    finally:
        for unit in filter(_compat.is_in_sharded_forward, reversed(idle)):
            _compat.end_sharded_forward(unit)


def with_weights_for_backward(features: Tensor, units: Iterable[nn.Module]) -> Tensor:
    """A gradient that enters in the middle of a unit would otherwise find that unit's weights freed."""
    for unit in filter(_compat.is_in_sharded_forward, units):
        features = _compat.gathering_in_backward(unit, features)
    return features


def inside_root(trainer: Trainer, step: Callable[..., Any]) -> Callable[..., Any]:
    """``step``, as FSDPStrategy runs it: inside the forward pass of the wrapper that holds the outermost weights."""
    root: Any = trainer.strategy.model
    if not is_flattening_wrapper(root):
        return step
    root.check_is_root()  # this sets FSDP up, which must not happen in a sandbox that would undo it

    def run(*args: Any) -> Any:
        if _compat.is_in_sharded_forward(root):
            return step(*args)
        pending = [args]

        def redirected(forward: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
            return step(*pending.pop()) if pending else forward(*inputs, **options)

        with Patch(trainer.lightning_module, "forward", redirected), closed_afterwards([root, *units_of(root.module)]):
            return root()

    return run
