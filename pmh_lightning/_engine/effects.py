"""A pass may have effects, such as moving a momentum encoder or filling a cache. Only the user's pass keeps them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from pmh_lightning._compat import version_of
from pmh_lightning._engine.call import Call
from pmh_lightning._engine.contents import refill
from pmh_lightning._engine.layers import batch_norm, caches
from pmh_lightning._engine.plan import Plan
from pmh_lightning._engine.state import Slot, Snapshot, is_plain
from pmh_lightning.errors import PMHError


class Effects:
    """Made just before the user's pass, so that a second pass can start from the same state."""

    def __init__(self, plan: Plan, call: Call) -> None:
        self._before, self._slots, self._tensors, foreseen = _state_before(plan, call)
        self._marks = _marks(self._tensors)
        #: Those that ``unforeseen`` has just read, for the second pass that follows it.
        self._latest: list[int] | None = None
        self._values = {id(tensor): tensor.detach().clone() for tensor in foreseen}

    def unforeseen(self) -> list[str]:
        """The names of the tensors that the user's pass has written into, and whose earlier values were not kept."""
        self._latest = marks = _marks(self._tensors)
        if marks == self._marks:
            return []
        changed = (slot for slot, old, new in zip(self._slots, self._marks, marks, strict=True) if old != new)
        return [slot.name for slot in changed if id(slot.tensor) not in self._values]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """The block finds the state that the user's pass found, and leaves the state that the user's pass left."""
        displaced = self._before.restore()
        marks, self._latest = self._latest or _marks(self._tensors), None
        try:
            self.substitute_written_tensors(marks)
            yield
        finally:
            self._before.restore()
            for container, contents in displaced:
                refill(container, contents)
        if marks != (now := _marks(self._tensors)):
            name = next(slot.name for slot, old, new in zip(self._slots, marks, now, strict=True) if old != new)
            raise PMHError(
                f"The second pass through the encoder wrote into {name!r}, which your own pass had left alone, and "
                "that cannot be undone. Make that update in `training_step` and not in the encoder, or assign a new "
                "tensor to the attribute instead of changing it in place."
            )

    def substitute_written_tensors(self, marks: list[int] | None = None) -> None:
        """Replace each tensor that a pass writes into by a copy, with its earlier value where that is known."""
        if (marks := marks or _marks(self._tensors)) == self._marks and not self._values:
            return
        copies: dict[int, Tensor] = {}
        for slot, old, new in zip(self._slots, self._marks, marks, strict=True):
            tensor = slot.tensor
            if old == new and id(tensor) not in self._values:
                continue
            if id(tensor) not in copies:
                value = self._values.get(id(tensor), tensor.detach())
                passes_gradient = tensor.requires_grad and torch.is_grad_enabled() and value.shape == tensor.shape
                copies[id(tensor)] = value + (tensor - tensor.detach()) if passes_gradient else value.clone()
            slot.container[slot.key] = copies[id(tensor)]


class _State(NamedTuple):
    """All that a model holds, the tensors of it that are watched, and those that a pass is known to write into."""

    snapshot: Snapshot
    slots: list[Slot]
    tensors: list[Tensor]
    foreseen: list[Tensor]


def _state_before(plan: Plan, call: Call) -> _State:
    """Walking through a model costs a fifth of a small step, so the last walk is used again while it still holds."""
    known, objects = plan.effects, caches.objects_in(call)
    memo = {} if any(objects.values()) else plan.memo  # an argument's objects are new in each call
    last = memo.get(_State)
    if last is not None and (renewed := last.snapshot.renewed()) is not None:
        memo[_State] = _State(renewed, *last[1:])
        return memo[_State]
    snapshot = Snapshot({"": plan.model, **objects}, "modules", known.containers)
    replayed = batch_norm.replayed_buffers(plan.batch_norms)
    slots = [
        slot
        for slot in snapshot.slots
        if is_plain(slot.tensor) and id(slot.tensor) not in replayed and isinstance(slot.container, dict | list)
    ]
    foreseen = [
        slot.tensor
        for slot in slots
        if slot.name in known.tensors
        or (id(slot.container), slot.key) in known.tensors
        or (known.writes_arguments and caches.holds(slot))
    ]
    memo[_State] = _State(snapshot, slots, [slot.tensor for slot in slots], foreseen)
    return memo[_State]


def _marks(tensors: list[Tensor]) -> list[int]:
    """What changes when a tensor is written into or its ``data`` is replaced, and can be read without the device."""
    return [version_of(tensor) << 64 | tensor.data_ptr() for tensor in tensors]
