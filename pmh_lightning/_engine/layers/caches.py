"""An argument that the encoder changes, such as a language model's cache of keys and values.

A second pass must find it as the user's pass did, and cannot take some of its samples.
"""

from typing import Any

from pmh_lightning._batches.nested import opaque_in
from pmh_lightning._engine.call import Call
from pmh_lightning._engine.state import Slot, Snapshot

_NAME = "argument"


def objects_in(call: Call) -> dict[str, Any]:
    """The arguments that are neither tensors nor containers of them, as roots for a snapshot."""
    return {_NAME: tuple(opaque_in((call.args, call.kwargs)))}


def holds(slot: Slot) -> bool:
    """Whether the tensor was reached through an argument."""
    return slot.name.startswith(f"{_NAME}.")


def is_given_one(call: Call) -> bool:
    return any(map(holds, Snapshot(objects_in(call), "attributes").slots))
