"""What one trial call of the encoder shows about it."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from pmh_lightning._batches.nested import tensors_in
from pmh_lightning._core.randomness import RandomState
from pmh_lightning.callbacks.call import Call
from pmh_lightning.callbacks.patching import Patch
from pmh_lightning.callbacks.plan import Tap
from pmh_lightning.callbacks.sandbox import contents_of
from pmh_lightning.callbacks.selection import EMBEDDINGS


@dataclass
class Visit:
    """One call of a submodule. ``start`` and ``end`` are ticks of one clock."""

    module: nn.Module
    start: int
    end: int
    is_checkpointed: bool
    #: Of an embedding, which of the encoder's inputs it looks up.
    embedded_inputs: list[str]
    gives_features: bool = False


class Trace:
    """Runs ``call``, and so changes the model: use it in a sandbox."""

    def __init__(self, model: nn.Module, encoder: nn.Module, call: Call) -> None:
        self.visits: list[Visit] = []
        #: For each of the encoder's inputs, the keywords under which submodules were given it.
        self.aliases: dict[str, set[str]] = defaultdict(set)
        self._inputs = call.tensors()
        self._clock = 0
        buffers = [
            (module, name, buffer.clone())
            for module in encoder.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if not isinstance(module, _BatchNorm) and buffer.layout == torch.strided
        ]
        contents = {module: contents_of(module) for module in model.modules()}
        random_state = RandomState(next(iter(self._inputs.values())).device)
        with ExitStack() as hooks:
            for name, module in encoder.named_modules():
                if module is not encoder and "parametrizations" not in name.split("."):  # they compute weights
                    hooks.enter_context(Patch(module, "forward", partial(self._visit, module)))
            self._visit(encoder, call.function, *call.args, **call.kwargs)
        self.is_random = random_state.has_advanced()
        self.stateful = [
            module for module, before in contents.items() if list(map(id, before)) != list(map(id, contents_of(module)))
        ]
        self.moving_buffers = [
            (module, name) for module, name, before in buffers if not torch.equal(getattr(module, name), before)
        ]

    def visits_of(self, module: nn.Module) -> list[Visit]:
        return [visit for visit in self.visits if visit.module is module]

    def parameters_before(self, tap: Tap) -> set[nn.Parameter]:
        """Of the modules that had finished when it was read, and the own ones of those that were still running."""
        last = self.visits_of(tap.module)[-1]
        tick = last.start if tap.reads_input else last.end
        return {p for v in self.visits if v.start < tick for p in v.module.parameters(recurse=v.end <= tick)}

    def _visit(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for path, tensor in self._inputs.items():
            self.aliases[path].update(keyword for keyword, value in kwargs.items() if value is tensor)
        embedded = []
        if isinstance(module, EMBEDDINGS):
            ids = {_storage(tensor) for _, tensor in tensors_in((args, kwargs))}
            embedded = [path for path, t in self._inputs.items() if t.layout == torch.strided and _storage(t) in ids]
        self._clock += 1
        visit = Visit(module, self._clock, self._clock, _inside_checkpoint(), embedded)
        self.visits.append(visit)
        output = forward(*args, **kwargs)
        self._clock += 1
        visit.end = self._clock
        visit.gives_features = any(x.is_floating_point() and x.ndim > 1 for _, x in tensors_in(output))
        return output


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """With those that weight norm, or any other parametrisation, has moved into a submodule."""
    return [p for name, p in module.named_parameters() if "." not in name or name.startswith("parametrizations.")]


def _storage(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views."""
    return tensor.untyped_storage().data_ptr()


def _inside_checkpoint() -> bool:
    """Gradient checkpointing has no public flag, but both of its forms are on the stack while they run."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None
