"""Calls a plain model with a batch that may hold more than the model takes."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from pmh_lightning._batches.labels import find_inputs
from pmh_lightning._batches.nested import is_graph


def call_with(model: nn.Module, inputs: Any) -> Any:
    """Of a mapping, it gets the items that its ``forward`` names, or else the inputs alone. A graph may stay whole."""
    parameters = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
    if is_graph(inputs) and "edge_index" in parameters:
        inputs = inputs.to_dict()
    if not isinstance(inputs, Mapping):
        return model(inputs)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return model(**inputs)
    if named := {name: value for name, value in inputs.items() if name in parameters}:
        return model(**named)
    return model((find_inputs(inputs) or ("", inputs))[1])
