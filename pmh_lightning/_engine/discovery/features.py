"""Where φ is read: at the user's layers, or else at what enters the heads that the loss is computed from."""

import re

from torch import nn

from pmh_lightning._engine.discovery.names import Selection
from pmh_lightning._engine.discovery.trace import Trace, has_matrix, own_parameters
from pmh_lightning._engine.discovery.usage import Usage
from pmh_lightning._engine.plan import Encoder, Site, Tap, Visit
from pmh_lightning.errors import PMHError

_AUXILIARY = re.compile(r"(^|[._])aux|deep_supervision", re.IGNORECASE)
_ADVERSARY = re.compile("domain|discrim|advers", re.IGNORECASE)
#: A branch with more layers than this is the backbone going on, and not a head.
_DEEPEST_HEAD = 3
_PRODUCTS = {"mm", "addmm", "linear", "matmul"}
_ACTIVATIONS = {"relu", "relu_", "gelu", "silu", "silu_"}
#: A layer that reverses the gradient keeps the values, by one of these operations.
_MAY_REVERSE = {"view", "alias", "clone", "mul", "sub"}


def named_taps(
    selection: Selection, encoder: Encoder, sites: list[Site], trace: Trace, ever_called: set[nn.Module]
) -> list[Tap]:
    """The user's layers in the order in which they run, after any that were dropped at random."""
    site = max(sites, key=trace.tick_of)
    names = selection.layers or []
    dropped = [n for n in names if selection.modules[n] in ever_called and not trace.visits_of(selection.modules[n])]
    ends = {n: trace.last_visit("layers", n, selection.modules[n], encoder).end for n in names if n not in dropped}
    for name, end in ends.items():
        if end <= trace.tick_of(site):
            raise PMHError(
                f"`layers`: {name!r} has finished by the time that δ is added to {site}, so δ cannot move it. Pass a "
                "later layer as `layers`, or an earlier place as `inject`."
            )
    return [Tap(name, selection.modules[name]) for name in (*dropped, *sorted(ends, key=ends.__getitem__))]


def found_taps(
    selection: Selection, encoder: Encoder, sites: list[Site], trace: Trace, usage: Usage | None, has_outside: bool
) -> list[Tap]:
    """``has_outside`` says whether the model has a module beside the encoder that may be the head."""
    site = max(sites, key=trace.tick_of)
    if site.module is encoder.module:
        raise PMHError(
            f"`inject`: δ is added to {site}, which is the end of the encoder, so δ cannot move its features. Pass an "
            "earlier place as `inject`."
        )
    branches = _Branches(selection, encoder, site, trace, usage)
    head_is_outside = has_outside if usage is None else bool(usage.in_head)
    return (None if head_is_outside else branches.before_heads()) or branches.outputs()


class _Branches:
    """The part of the traced pass that leads from δ to the loss. A head is a layer there that no other follows."""

    def __init__(self, selection: Selection, encoder: Encoder, site: Site, trace: Trace, usage: Usage | None) -> None:
        self._selection, self._encoder, self._trace, self._usage = selection, encoder, trace, usage
        self._flow, self._injected = trace.flow, trace.tick_of(site)
        self._start = set(trace.nodes_at(site))
        self._moved = self._flow.descendants(self._start)
        self._ends = [node for node in trace.ends(usage) if node in self._moved]
        self._live = self._flow.ancestors(self._ends) & self._moved
        self._layers = [layer for layer in trace.whole_layers() if self._is_live(layer)]
        #: For each node, the most layers that lie on a way from δ to it.
        self._depth: dict[int, int] = {}
        results = {node for layer in self._layers for node in layer.outputs.values()}
        for node in sorted(self._live):
            before = max((self._depth.get(parent, 0) for parent in self._flow.nodes[node].parents), default=0)
            self._depth[node] = before + (node in results)

    def outputs(self) -> list[Tap]:
        """The encoder's outputs that a head outside it takes, or else its first."""
        whole, usage = self._trace.visits[0], self._usage
        used = () if usage is None else usage.in_head or usage.in_loss
        chosen = {path: node for path, node in self._features(whole.outputs).items() if path in used}
        if any(isinstance(module, nn.RNNBase) for module in self._encoder.module.modules()):
            # Its last state has the samples second.
            chosen = {path: node for path, node in chosen.items() if len(self._flow.nodes[node].shape) != 3}
        return self._taps(whole, chosen, reads_input=False) or [Tap(self._encoder.name, self._encoder.module)]

    def before_heads(self) -> list[Tap]:
        """Empty if the encoder has no head, or learns nothing before it."""
        nodes = self._flow.nodes
        regions = [nodes[node].parents[0] for node in self._live if "roi_" in nodes[node].operation]
        if regions:  # a detector proposes other regions once its image has changed, so later features cannot be paired
            return self._shared(regions, [])
        followed = self._flow.ancestors(node for layer in self._layers for node in layer.inputs.values())
        heads = [layer for layer in self._layers if followed.isdisjoint(layer.outputs.values())]
        heads = [head for head in heads if head.has_gradient] or heads  # a teacher's has none
        if not heads:
            return self._before_last_layer()
        if len({head.module for head in heads}) == 1:
            return self._before_only_head(heads)
        if self._end_one_block(heads):
            return []
        heads = self._without_side_heads(heads)
        if len({head.module for head in heads}) == 1:
            return self._into(heads[-1])
        targets = [node for head in heads for node in head.inputs.values()]
        return self._shared(targets, heads) or [
            tap for head in {head.module: head for head in heads}.values() for tap in self._into(head)
        ]

    def _before_only_head(self, calls: list[Visit]) -> list[Tap]:
        results = {node for call in calls for node in call.outputs.values()}
        after = self._flow.descendants(results)
        end = next((node for node in self._ends if node in after and len(self._flow.nodes[node].shape) > 1), None)
        around = set() if end is None else self._flow.ancestors([end], stop_at=results) - after
        if end is not None and any(self._depth.get(node) for node in around):
            # Learned features pass this layer by, so it ends a residual block. A head may follow as a bare product.
            has_product = any(self._flow.nodes[node].operation in _PRODUCTS for node in after - results if node <= end)
            return self._shared([end], []) if has_product else []
        taps = self._into(calls[-1])
        if len(taps) != 1:
            return taps
        return [Tap(taps[0].name, taps[0].module, True, self._alternatives(taps[0].module), taps[0].path)]

    def _end_one_block(self, heads: list[Visit]) -> bool:
        """Whether they join before an activation whose result is returned, as a residual block's two ways do."""
        joined = set.intersection(*(self._flow.descendants(head.outputs.values()) for head in heads))
        before_output = self._flow.ancestors(end for end in self._ends if len(self._flow.nodes[end].shape) > 1)
        return any(self._flow.nodes[node].operation in _ACTIVATIONS for node in joined & before_output)

    def _without_side_heads(self, heads: list[Visit]) -> list[Visit]:
        """Leave out the heads that branch off part of the way up, as an auxiliary classifier does."""
        heads = [head for head in heads if not _AUXILIARY.search(self._name(head))] or heads
        outputs = [node for node in self._trace.visits[0].outputs.values() if self._flow.nodes[node].shape]
        behind = [self._flow.ancestors([node]) for node in outputs]

        def precedence(head: Visit) -> tuple[bool, int, int]:
            reached = (index for index, nodes in enumerate(behind) if not nodes.isdisjoint(head.outputs.values()))
            return bool(_ADVERSARY.search(self._name(head))), next(reached, len(behind)), -self._depth_of(head)

        main = min(heads, key=precedence)
        before = {head: self._flow.ancestors(head.inputs.values()) & self._live for head in heads}
        trunk = set.intersection(*before.values())
        shared = [layer for layer in self._layers if not trunk.isdisjoint(layer.outputs.values())]
        # The module that the main head is written as, which may be a stack of layers.
        whole = next((v for v in self._trace.visits[1:] if v.holds(main) and not any(map(v.holds, shared))), main)
        entered = max((self._depth.get(node, 0) for node in whole.inputs.values()), default=0)

        def branches_off(head: Visit) -> bool:
            fork = max((self._depth[node] for node in before[main] & before[head]), default=0)
            if whole.holds(head) or entered <= fork or self._depth_of(head) > self._depth_of(main) + _DEEPEST_HEAD:
                return False
            is_short_cut = self._width(head) == self._width(main) and self._depth_of(head) <= self._depth_of(main)
            own_start = [node for node in before[main] - before[head] if self._depth[node] == fork]
            if any(map(self._may_reverse, own_start)):  # then it is the main head that is the adversary
                return False
            is_backbone = self._depth_of(main) - fork > _DEEPEST_HEAD
            return is_short_cut or is_backbone or bool(_ADVERSARY.search(self._name(head)))

        return [main, *(head for head in heads if head is not main and not branches_off(head))]

    def _shared(self, targets: list[int], heads: list[Visit]) -> list[Tap]:
        """The last input or output of a module that every way from δ to ``targets`` goes through."""
        needed = self._flow.ancestors(targets)
        cuts = []
        for visit in {visit.module: visit for visit in self._trace.visits[1:]}.values():
            for reads_input, nodes in ((True, visit.inputs), (False, visit.outputs)):
                cut = {path: node for path, node in self._features(nodes).items() if node in needed}
                if cut:
                    # Of several names for the same tensors, a head's input comes first, and outer before inner.
                    kind = 1 if not reads_input else 2 if heads and visit.holds(heads[0]) else 0
                    cuts.append(((max(cut.values()), kind, -visit.start), visit, cut, reads_input))
        for _, visit, cut, reads_input in sorted(cuts, key=lambda each: each[0], reverse=True):
            if self._start.isdisjoint(self._flow.ancestors(targets, stop_at=set(cut.values()))):
                return self._taps(visit, cut, reads_input) if self._is_learned(cut) else []
        return []

    def _into(self, head: Visit) -> list[Tap]:
        nodes = {path: node for path, node in head.inputs.items() if node in self._moved}
        return self._taps(head, nodes, reads_input=True) if self._is_learned(nodes) else []

    def _before_last_layer(self) -> list[Tap]:
        """Values that leave torch, or that the encoder stores and does not return, can be followed only in time."""
        weighted = [visit for visit in self._trace.visits[1:] if own_parameters(visit.module)]
        last = next((layer for layer in reversed(self._trace.whole_layers()) if layer in self._trace.visits[1:]), None)
        if last is None or not any(self._injected < other.end < last.start for other in weighted):
            return []
        return [Tap(self._name(last), last.module, True, self._alternatives(last.module))]

    def _taps(self, visit: Visit, nodes: dict[str, int], reads_input: bool) -> list[Tap]:
        name = self._encoder.name if visit is self._trace.visits[0] else self._name(visit)
        paths = list({node: path for path, node in reversed(nodes.items())}.values())[::-1]
        if paths == [visit.first_input if reads_input else visit.first_output]:
            return [Tap(name, visit.module, reads_input)]
        return [Tap(name, visit.module, reads_input, path=path) for path in paths]

    def _alternatives(self, head: nn.Module) -> tuple[nn.Module, ...]:
        """Layers that did not run and take the same features, as the other heads of a multi-task model do."""

        def kind(module: nn.Module) -> tuple[type, list[object]]:
            return type(module), [p.shape[1:] for p in module.parameters(recurse=False)]

        modules = self._encoder.module.modules()
        return tuple(m for m in modules if kind(m) == kind(head) and has_matrix(m) and not self._trace.visits_of(m))

    def _is_learned(self, nodes: dict[str, int]) -> bool:
        """Whether a module with parameters lies between δ and these tensors."""
        before = (self._flow.ancestors(nodes.values()) & self._moved) - self._start
        visits = self._trace.visits[1:]
        return any(not before.isdisjoint(visit.outputs.values()) and own_parameters(visit.module) for visit in visits)

    def _is_live(self, layer: Visit) -> bool:
        return not self._moved.isdisjoint(layer.inputs.values()) and not self._live.isdisjoint(layer.outputs.values())

    def _features(self, nodes: dict[str, int]) -> dict[str, int]:
        known = self._flow.nodes
        return {p: n for p, n in nodes.items() if n in self._moved and known[n].is_float and len(known[n].shape) > 1}

    def _may_reverse(self, index: int) -> bool:
        node = self._flow.nodes[index]
        return node.operation in _MAY_REVERSE and node.shape == self._flow.nodes[node.parents[0]].shape

    def _depth_of(self, layer: Visit) -> int:
        return max(self._depth.get(node, 0) for node in layer.outputs.values())

    def _width(self, layer: Visit) -> int:
        shape = self._flow.nodes[next(iter(layer.outputs.values()))].shape
        return shape[1] if len(shape) > 3 else shape[-1] if shape else 1

    def _name(self, visit: Visit) -> str:
        return self._selection.name_of(visit.module)
