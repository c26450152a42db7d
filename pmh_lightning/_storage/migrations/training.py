"""The state of PMH in a checkpoint, and nuisance files."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from pmh_lightning._storage.formats import require_known_format

STATE_FORMAT = 4


def upgraded_state(stored: dict[str, Any]) -> dict[str, Any]:
    """The state in today's format, with the settings that its training began with."""
    require_known_format("PMH", stored, STATE_FORMAT)
    state = dict(stored)
    if state["format"] < 2:
        directions = state["signal"]
        state["signal"] = {} if directions is None else {"": {"$class": "Subspace", "basis": directions, "sigma": 1.0}}
        state["estimates"] = []
    if state["format"] < 3:
        state["unit"] = "rows"
    if state["format"] < 4:  # a weight that was given is given again, and the default was 1
        state |= {"weight": 1.0, "sensitivity": None, "adaptation": None}
    return state | {"format": STATE_FORMAT}


def first_format_nuisance(metadata: Mapping[str, str], tensor_named: Callable[[str], Tensor]) -> dict[str, Any]:
    """A nuisance file of format 1, which held one subspace, as today's plain data."""
    eigengap = float(metadata["eigengap"]) if "eigengap" in metadata else None
    return {"$class": "Subspace", "basis": tensor_named("basis"), "sigma": tensor_named("sigma"), "eigengap": eigengap}
