"""A pass may have effects, such as moving a momentum encoder or filling a cache. Only the user's pass keeps them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pmh_lightning._compat import version_of
from pmh_lightning._engine.call import Call
from pmh_lightning._engine.layers import batch_norm, caches
from pmh_lightning._engine.plan import Plan
from pmh_lightning._engine.state import Slot, Snapshot, is_plain, refill
from pmh_lightning.errors import PMHError


class Effects:
    """Made just before the user's pass, so that a second pass can start from the same state."""

    def __init__(self, plan: Plan, call: Call) -> None:
        known = plan.effects
        self._before = Snapshot({"": plan.model, **caches.objects_in(call)}, "modules", known.containers)
        replayed = batch_norm.replayed_buffers(plan.batch_norms)
        self._slots = [
            slot
            for slot in self._before.slots
            if is_plain(slot.tensor) and id(slot.tensor) not in replayed and isinstance(slot.container, dict | list)
        ]
        self._marks = _marks(self._slots)
        self._values = {
            id(slot.tensor): slot.tensor.detach().clone()
            for slot in self._slots
            if slot.name in known.tensors
            or (id(slot.container), slot.key) in known.tensors
            or (known.writes_arguments and caches.holds(slot))
        }

    def unforeseen(self) -> list[str]:
        """The names of the tensors that the user's pass has written into, and whose earlier values were not kept."""
        if (marks := _marks(self._slots)) == self._marks:
            return []
        changed = (slot for slot, old, new in zip(self._slots, self._marks, marks, strict=True) if old != new)
        return [slot.name for slot in changed if id(slot.tensor) not in self._values]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """The block finds the state that the user's pass found, and leaves the state that the user's pass left."""
        displaced = self._before.restore()
        marks = _marks(self._slots)
        try:
            self.substitute_written_tensors(marks)
            yield
        finally:
            self._before.restore()
            for container, contents in displaced:
                refill(container, contents)
        if marks != (now := _marks(self._slots)):
            name = next(slot.name for slot, old, new in zip(self._slots, marks, now, strict=True) if old != new)
            raise PMHError(
                f"The second pass through the encoder wrote into {name!r}, which your own pass had left alone, and "
                "that cannot be undone. Make that update in `training_step` and not in the encoder, or assign a new "
                "tensor to the attribute instead of changing it in place."
            )

    def substitute_written_tensors(self, marks: list[tuple[int, int]] | None = None) -> None:
        """Replace each tensor that a pass writes into by a copy, with its earlier value where that is known."""
        copies: dict[int, Tensor] = {}
        for slot, old, new in zip(self._slots, self._marks, marks or _marks(self._slots), strict=True):
            tensor = slot.tensor
            if old == new and id(tensor) not in self._values:
                continue
            if id(tensor) not in copies:
                value = self._values.get(id(tensor), tensor.detach())
                passes_gradient = tensor.requires_grad and torch.is_grad_enabled() and value.shape == tensor.shape
                copies[id(tensor)] = value + (tensor - tensor.detach()) if passes_gradient else value.clone()
            slot.container[slot.key] = copies[id(tensor)]


def _marks(slots: list[Slot]) -> list[tuple[int, int]]:
    """What changes when a tensor is written into or its ``data`` is replaced, and can be read without the device."""
    return [(version_of(slot.tensor), slot.tensor.data_ptr()) for slot in slots]
