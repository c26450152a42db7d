"""What one trial call of the encoder shows about it."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pmh_lightning._batches.nested import tensors_in
from pmh_lightning._compat import buffer_table
from pmh_lightning._engine.call import Call
from pmh_lightning._engine.discovery.names import EMBEDDINGS
from pmh_lightning._engine.layers import caches
from pmh_lightning._engine.layers.checkpointing import is_inside_checkpoint
from pmh_lightning._engine.patching import Patch
from pmh_lightning._engine.plan import KnownEffects, Tap, Visit
from pmh_lightning._engine.sandbox import Sandbox
from pmh_lightning._engine.state import is_plain
from pmh_lightning.randomness import RandomState


class Trace:
    """Runs ``call`` inside ``sandbox``, and notes which submodules it calls and what it changes."""

    def __init__(self, encoder: nn.Module, call: Call, sandbox: Sandbox) -> None:
        self.visits: list[Visit] = []
        #: For each of the encoder's inputs, the keywords under which submodules were given it.
        self.aliases: dict[str, set[str]] = defaultdict(set)
        self._inputs = call.tensors()
        self._clock = 0
        tables = [buffer_table(module) for module in encoder.modules()]
        buffers = [(t, name, x, x.clone()) for t in tables for name, x in t.items() if x is not None and is_plain(x)]
        random_state = RandomState(call.device())
        with ExitStack() as hooks:
            for name, module in encoder.named_modules():
                if module is not encoder and "parametrizations" not in name.split("."):  # they compute weights
                    hooks.enter_context(Patch(module, "forward", partial(self._visit, module)))
            self._visit(encoder, call.function, *call.args, **call.kwargs)
        self.is_random = random_state.of_drawn() is not None
        written = sandbox.written()
        slots = [(slot.container, slot.key) for slot in written if not caches.holds(slot)]
        # A fused kernel may write a buffer without saying so.
        slots += [(table, name) for table, name, x, before in buffers if not torch.equal(x, before)]
        self.effects = KnownEffects(
            (*sandbox.snapshot.changed(), *(container for container, _ in slots)),
            frozenset((id(container), key) for container, key in slots),
            writes_arguments=any(map(caches.holds, written)),
        )

    def visits_of(self, module: nn.Module) -> list[Visit]:
        return [visit for visit in self.visits if visit.module is module]

    def parameters_before(self, tap: Tap) -> set[nn.Parameter]:
        """The parameters of the modules that had finished when it was read, and the own ones of those still running."""
        if not (visits := self.visits_of(tap.module)):  # it was dropped at random
            return set(tap.module.parameters())
        tick = visits[-1].start if tap.reads_input else visits[-1].end
        return {p for v in self.visits if v.start < tick for p in v.module.parameters(recurse=v.end <= tick)}

    def _visit(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for path, tensor in self._inputs.items():
            self.aliases[path].update(keyword for keyword, value in kwargs.items() if value is tensor)
        embedded = []
        if isinstance(module, EMBEDDINGS):
            ids = {_storage(tensor) for _, tensor in tensors_in((args, kwargs))}
            embedded = [path for path, t in self._inputs.items() if t.layout == torch.strided and _storage(t) in ids]
        self._clock += 1
        visit = Visit(module, self._clock, self._clock, is_inside_checkpoint(), embedded)
        self.visits.append(visit)
        output = forward(*args, **kwargs)
        self._clock += 1
        visit.end = self._clock
        visit.gives_features = any(x.is_floating_point() and x.ndim > 1 for _, x in tensors_in(output))
        return output


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The module's own, with those that weight norm or any other parametrisation has moved into a submodule."""
    return [p for name, p in module.named_parameters() if "." not in name or name.startswith("parametrizations.")]


def _storage(tensor: Tensor) -> int:
    """An identity of the tensor's memory, which is the same for a tensor and its views."""
    return tensor.untyped_storage().data_ptr()
