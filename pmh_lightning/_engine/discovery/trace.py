"""What one trial call of the encoder shows about it."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from pmh_lightning._batches.nested import first_argument, tensors_in
from pmh_lightning._batches.pooling import feature_paths
from pmh_lightning._compat import buffer_table, submodule_table
from pmh_lightning._engine.call import Call
from pmh_lightning._engine.discovery.flow import Flow
from pmh_lightning._engine.discovery.names import EMBEDDINGS
from pmh_lightning._engine.discovery.usage import Usage
from pmh_lightning._engine.layers import caches
from pmh_lightning._engine.layers.checkpointing import is_inside_checkpoint
from pmh_lightning._engine.patching import Patch
from pmh_lightning._engine.plan import Encoder, KnownEffects, Site, Tap, Visit
from pmh_lightning._engine.sandbox import Sandbox
from pmh_lightning._engine.state import is_plain
from pmh_lightning.errors import PMHError
from pmh_lightning.randomness import RandomState


class Trace:
    """Runs ``call`` inside ``sandbox``, and notes the submodules it calls, their flow and what it changes."""

    def __init__(self, encoder: nn.Module, call: Call, sandbox: Sandbox) -> None:
        self.visits: list[Visit] = []
        #: For each of the encoder's inputs, the keywords under which submodules were given it.
        self.aliases: dict[str, set[str]] = defaultdict(set)
        self._inputs = call.tensors()
        self._clock = 0
        self.flow = Flow(self._inputs)
        tables = [buffer_table(module) for module in encoder.modules()]
        buffers = [(t, name, x, x.clone()) for t in tables for name, x in t.items() if x is not None and is_plain(x)]
        random_state = RandomState(call.device())
        with self.flow, ExitStack() as hooks:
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

    def last_visit(self, argument: str, name: str, module: nn.Module, encoder: Encoder) -> Visit:
        """The last call of a module that the user named as ``argument``."""
        visits = self.visits_of(module)
        if not visits:
            raise PMHError(
                f"`{argument}`: {name!r} is not called when the encoder, {encoder}, runs. Name a submodule that is; "
                f"for the items of a ModuleList, write '{name}.*'."
            )
        return visits[-1]

    def tick_of(self, site: Site) -> int:
        return 0 if site.module is None else self.visits_of(site.module)[0].end

    def nodes_at(self, site: Site) -> list[int]:
        if site.module is None:
            return [self.flow.sources[path] for path in site.paths_in(self._inputs)]
        visit = self.visits_of(site.module)[0]
        return [node for path, node in visit.outputs.items() if path == visit.first_output]

    def ends(self, usage: Usage | None) -> list[int]:
        """The outputs that the loss is computed from. An encoder that returns none may have stored any layer's."""
        outputs = self.visits[0].outputs
        used = [node for path, node in outputs.items() if usage is None or path in usage.in_loss]
        return used or [node for layer in self.layers() for node in layer.outputs.values()]

    def layers(self) -> list[Visit]:
        """The calls of the innermost modules that apply a weight matrix."""
        weighted = [visit for visit in self.visits if _applies_matrix(visit.module)]
        # Visits are in the order of their starts, so one that holds others holds the next.
        return [visit for visit, after in zip_longest(weighted, weighted[1:]) if not (after and visit.holds(after))]

    def whole_layers(self) -> list[Visit]:
        """As ``layers``, but a layer with its adapters is one, and so is a graph convolution."""
        wholes = [visit for visit in self.visits if _is_one_layer(visit.module)]
        return list(dict.fromkeys(next((w for w in wholes if w.holds(layer)), layer) for layer in self.layers()))

    def parameters_before(self, tap: Tap) -> set[nn.Parameter]:
        """The parameters of the modules that had finished when it was read, and the own ones of those still running."""
        if not (visits := self.visits_of(tap.module)):  # it was dropped at random
            return set(tap.module.parameters())
        tick = visits[-1].start if tap.reads_input else visits[-1].end
        return {p for v in self.visits if v.start < tick for p in v.module.parameters(recurse=v.end <= tick)}

    def _visit(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for path, tensor in self._inputs.items():
            self.aliases[path].update(keyword for keyword, value in kwargs.items() if value is tensor)
        self._clock += 1
        given = first_argument(args, kwargs)
        visit = Visit(module, self._clock, self._clock, is_inside_checkpoint(), self.flow.nodes_in(given))
        visit.first_input = next(feature_paths(given), None)
        self.visits.append(visit)
        output = forward(*args, **kwargs)
        self._clock += 1
        visit.end, visit.outputs = self._clock, self.flow.nodes_in(output)
        visit.first_output = next(feature_paths(output), None)
        visit.gives_features = any(x.is_floating_point() and x.ndim > 1 for _, x in tensors_in(output))
        visit.has_gradient = any(x.requires_grad for _, x in tensors_in(output))
        return output


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The module's own, with those that weight norm or any other parametrisation has moved into a submodule."""
    return [p for name, p in module.named_parameters() if "." not in name or name.startswith("parametrizations.")]


def has_matrix(module: nn.Module) -> bool:
    return any(p.ndim > 1 for p in module.parameters())


def _applies_matrix(module: nn.Module) -> bool:
    return not isinstance(module, EMBEDDINGS) and any(p.ndim > 1 for p in own_parameters(module))


def _is_one_layer(module: nn.Module) -> bool:
    """PEFT keeps the layer that it adapts as ``base_layer``, and PyG's convolutions have ``propagate``."""
    return "base_layer" in submodule_table(module) or hasattr(type(module), "propagate")
