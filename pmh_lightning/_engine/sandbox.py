"""Runs a model without a trace: what a pass of ours does to it must not reach the user's training."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from pmh_lightning import _compat
from pmh_lightning._batches.nested import tensors_in
from pmh_lightning._engine.layers.sharding import closed_afterwards, units_of, whole_parameters
from pmh_lightning._engine.patching import Patch, substituted
from pmh_lightning._engine.state import Slot, Snapshot, is_plain
from pmh_lightning.randomness import forked


class Sandbox(_compat.DispatchMode):
    """Copies a tensor of the model just before an operation first writes into it, so that no other needs a copy."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, arguments: Any) -> None:
        super().__init__()
        self.snapshot = Snapshot({"": model, "argument": arguments}, "code")
        self._memory = {id(s.tensor): (s.tensor, s.tensor.data) for s in self.snapshot.slots if is_plain(s.tensor)}
        self._unwritten: dict[int, list[Tensor]] = defaultdict(list)
        for _, memory in self._memory.values():
            self._unwritten[_storage(memory)].append(memory)
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for _, tensor in tensors_in(list(_compat.written_arguments(operation, args, kwargs or {}))):
            for memory in self._unwritten.pop(_storage(tensor), ()) if is_plain(tensor) else ():
                self._copies[id(memory)] = memory, memory.clone()
        return operation(*args, **kwargs or {})

    def written(self) -> list[Slot]:
        """The tensors that have been written into so far, or whose ``data`` has been replaced."""
        ids = {
            key
            for key, (tensor, memory) in self._memory.items()
            if id(memory) in self._copies or tensor.data_ptr() != memory.data_ptr()
        }
        return [slot for slot in self.snapshot.slots if id(slot.tensor) in ids]

    def undo(self) -> None:
        for memory, copy in self._copies.values():
            memory.copy_(copy)
        for tensor, memory in self._memory.values():
            if tensor.data_ptr() != memory.data_ptr():
                tensor.data = memory
        self.snapshot.restore()


@contextmanager
def sandboxed(model: nn.Module, device: torch.device, arguments: Any = None) -> Iterator[Sandbox]:
    """Undo what the block does to the model, to the objects in ``arguments`` and to the random state; log nothing."""
    with ExitStack() as undo:
        undo.enter_context(forked(device))
        for module in model.modules():
            # BatchNorm's kernels write their running statistics without saying so, and autograd saves them.
            buffers = _compat.buffer_table(module)
            undo.enter_context(
                substituted(
                    buffers,
                    {name: x.clone() for name, x in buffers.items() if x is not None and not nn.parameter.is_lazy(x)},
                )
            )
        for parameter in model.parameters():  # a step may toggle an optimiser
            if parameter.is_leaf:  # FSDP may have put a view in its place
                undo.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
        undo.enter_context(muted(model))
        sandbox = Sandbox(model, arguments)
        undo.callback(sandbox.undo)
        with closed_afterwards(units_of(model)), sandbox:
            yield sandbox


@contextmanager
def attributes_kept(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Undo changes to the modules' plain attributes and updates of their metrics, but not changes to their weights."""
    modules = list(modules)
    snapshot = Snapshot({str(index): module for index, module in enumerate(modules)}, "attributes")
    for metric in (module for module in modules if isinstance(module, Metric)):  # its states are updated in place
        vars(metric).update({name: x.clone() for name, x in vars(metric).items() if isinstance(x, Tensor)})
    try:
        yield
    finally:
        snapshot.restore()


@contextmanager
def tensors_kept(model: nn.Module) -> Iterator[None]:
    """Undo a move of the model's tensors to another device or precision."""
    with ExitStack() as undo:
        for tensor in (x for p in whole_parameters(model) for x in (p, p.grad) if x is not None):
            undo.callback(setattr, tensor, "data", tensor.data)
        for buffers in map(_compat.buffer_table, model.modules()):
            undo.enter_context(substituted(buffers, dict(buffers)))
        yield


def muted(model: nn.Module) -> AbstractContextManager[None]:
    return Patch(model, "log", _drop_log) if callable(getattr(model, "log", None)) else nullcontext()


def _drop_log(*args: Any, **kwargs: Any) -> None:
    pass


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
