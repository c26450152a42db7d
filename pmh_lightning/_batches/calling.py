"""Calls a plain model with a batch that may hold more than the model takes."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pmh_lightning._batches.labels import count_inputs, find_inputs, find_labels
from pmh_lightning._batches.nested import is_graph, map_tensors
from pmh_lightning._compat import uncompiled


class Positional(tuple[Any, ...]):
    """Several inputs that a model takes one after the other, such as token ids and their mask."""


def inputs_and_labels(batch: Any) -> tuple[Any, Tensor | None]:
    """The inputs are a tuple's first item with any masks that follow it, or a mapping less its labels."""
    labels = find_labels(batch)
    if (count := count_inputs(batch)) > 1:
        return Positional(batch[:count]), labels
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    if isinstance(inputs, Mapping):
        inputs = {name: value for name, value in inputs.items() if labels is None or value is not labels}
    return inputs, labels


def arguments_for(model: nn.Module, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Of a mapping or a graph, the model gets the items that its ``forward`` names, or else the inputs alone."""
    parameters = inspect.signature(uncompiled(model).forward).parameters
    if is_graph(inputs) and "edge_index" in parameters:
        inputs = inputs.to_dict()
    if not isinstance(inputs, Mapping):
        return tuple(inputs) if isinstance(inputs, Positional) else (inputs,), {}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return (), dict(inputs)
    if named := {name: value for name, value in inputs.items() if name in parameters}:
        return (), named
    return ((find_inputs(inputs) or ("", inputs))[1],), {}


def call_with(model: nn.Module, inputs: Any) -> Any:
    args, kwargs = arguments_for(model, inputs)
    return model(*args, **kwargs)


def placed_for(model: nn.Module, inputs: Any) -> Any:
    """A copy of ``inputs``, which a model may change in place, on the model's device and in its precision."""
    like = next((x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()), torch.empty(0))
    return map_tensors(
        inputs, lambda path, x: x.to(like.device, like.dtype if x.is_floating_point() else x.dtype, copy=True)
    )


def tokens_in(inputs: Any) -> Tensor | None:
    """The mask that marks which positions of ``inputs`` are not padding, if they come with one."""
    if isinstance(inputs, Positional):
        return inputs[1]
    return inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
