"""Runs a model without a trace: what a pass of ours stores on it must not reach the user's step."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from pmh_lightning._core.randomness import forked
from pmh_lightning.callbacks.patching import Patch, substituted

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@contextmanager
def sandboxed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Undo what the block does to the model's buffers, metrics and attributes and to the random state; log nothing."""
    with ExitStack() as undo:
        undo.enter_context(forked(device))
        undo.enter_context(attributes_kept(model.modules()))
        undo.enter_context(muted(model))
        for module in model.modules():
            copies = {name: buffer.clone() for name, buffer in module._buffers.items() if buffer is not None}
            undo.enter_context(substituted(module._buffers, copies))
        yield


@contextmanager
def attributes_kept(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Undo assignments to the modules' attributes, changes to their lists, dicts and sets, and updates of metrics."""
    saved: list[tuple[Any, Any]] = []
    for module in modules:
        attributes = vars(module)
        saved += [(container, copy.copy(container)) for container in _containers(module)]
        if isinstance(module, Metric):  # its states are updated in place
            attributes.update({name: x.clone() for name, x in attributes.items() if isinstance(x, torch.Tensor)})
    try:
        yield
    finally:
        for container, contents in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


def muted(model: nn.Module) -> AbstractContextManager[None]:
    return Patch(model, "log", _drop_log) if hasattr(model, "log") else nullcontext()


def contents_of(module: nn.Module) -> list[Any]:
    """Every object that ``attributes_kept`` would put back."""
    return [item for c in _containers(module) for item in (c.values() if isinstance(c, dict) else c)]


def _containers(module: nn.Module) -> list[Any]:
    attributes = vars(module)
    own = (value for name, value in attributes.items() if name not in _MODULE_INTERNALS)
    return [attributes, *(value for value in own if type(value) in (list, dict, set, defaultdict, OrderedDict))]


def _drop_log(*args: Any, **kwargs: Any) -> None:
    pass
