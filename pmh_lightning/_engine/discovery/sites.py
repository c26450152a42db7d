"""Where δ is added: at the place that the user named, or else on the measurements among the encoder's inputs."""

import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pmh_lightning._batches.labels import is_named_like_a_label
from pmh_lightning._batches.nested import last_name
from pmh_lightning._engine.discovery.names import EMBEDDINGS, INPUT_PREFIX, Selection
from pmh_lightning._engine.discovery.trace import Trace
from pmh_lightning._engine.discovery.usage import Usage
from pmh_lightning._engine.plan import Encoder, Site, Sites, Visit
from pmh_lightning.errors import PMHError, choices_hint

_USUAL_NAMES = re.compile(r"x|src|inputs?|images?|imgs?|pixel_values|input_(values|features)|inputs_embeds")
_SIDE_NAMES = re.compile(r"(.*_)?(masks?|padding|weights?|lengths?)|edge_.*")
_STATE_NAMES = re.compile(r"(.*_)?(hidden|memory|mems|cache|past)(_.*)?|[hc][x0]?")
_TOKEN_NAMES = re.compile(r"(input_|token_)?ids|(.*_)?(tokens|text)")
_JOINING = {"cat", "concat", "stack", "copy_"}


def choose_sites(
    selection: Selection, encoder: Encoder, inputs: Mapping[str, Tensor], trace: Trace, usage: Usage | None
) -> Sites:
    """Each site under the name that edits know it by."""
    found = _Inputs(selection, encoder, inputs, trace, usage)
    names = {None: selection.inject} | {name: name for name in selection.places}
    return {key: found.measurements() if name is None else found.named(name) for key, name in names.items()}


class _Inputs:
    """The encoder's inputs, and what the traced pass did with each."""

    def __init__(
        self, selection: Selection, encoder: Encoder, inputs: Mapping[str, Tensor], trace: Trace, usage: Usage | None
    ) -> None:
        self._selection, self._encoder, self._inputs, self._trace = selection, encoder, inputs, trace
        self._flow = trace.flow
        self._live = self._flow.ancestors(trace.ends(usage))
        self._layers = [layer for layer in trace.layers() if not self._live.isdisjoint(layer.outputs.values())]
        self._numbers = [path for path, x in inputs.items() if _holds_numbers(x)]
        self._entries = self._first_layers()

    def named(self, name: str) -> Site:
        if not name.startswith(INPUT_PREFIX):
            self._trace.last_visit("inject", name, self._selection.modules[name], self._encoder)
            return Site(name, self._selection.modules[name])
        wanted = name.removeprefix(INPUT_PREFIX)
        for path in self._numbers:
            if f".{path}".endswith(f".{wanted}"):
                return Site(path)
        for pattern in filter(None, map(_as_item_of_list, self._numbers)):
            if any(f".{pattern}".endswith(f".{wanted}{end}") for end in ("", ".*")):
                return self._list(pattern)
        hint = choices_hint(name, [INPUT_PREFIX + path for path in self._numbers])
        raise PMHError(f"`inject`: the encoder, {self._encoder}, has no dense floating-point input {wanted!r}. {hint}")

    def measurements(self) -> Site:
        """Labels, masks and recurrent states enter no layer as they are: they only meet what layers have made."""
        possible = [path for path in self._numbers if not _is_label_or_mask(path)]
        if any(x.layout != torch.strided and last_name(path) == "x" for path, x in self._inputs.items()):
            possible = []  # what comes with sparse features describes a graph
        entering = [path for path in possible if path in self._entries]
        embedding, ids = self._embedding()
        if embedding is not None:
            entering = [path for path in entering if self._outranks(path, ids)]
            if not entering:
                return Site(self._selection.name_of(embedding.module), embedding.module)
        fed = self._flow.ancestors(node for layer in self._layers for node in layer.inputs.values())
        feeding = [path for path in possible if self._flow.sources[path] in fed]
        if entering or feeding:
            return self._likeliest(entering or feeding)
        # Values that pass through NumPy cannot be followed, and an encoder may hold its weights outside any layer.
        has_hidden_input = bool(self._layers)
        unseen = [path for path in possible if not has_hidden_input and (self._is_lost(path) or self._is_bare())]
        if unseen:
            return self._likeliest(unseen)
        found = ", ".join(
            f"{path} ({'sparse' if x.layout != torch.strided else x.dtype})" for path, x in self._inputs.items()
        )
        raise PMHError(
            f"`inject`: the encoder, {self._encoder}, has no dense floating-point input that its layers read, and runs "
            f"no embedding; it takes {found}. Pass the submodule whose output should get δ as `inject`, or an "
            "`encoder` that starts after it."
        )

    def _likeliest(self, paths: list[str]) -> Site:
        inputs = self._inputs
        preferences: list[Callable[[str], int]] = [
            lambda path: inputs[path].ndim > 3 and not _is_binary(inputs[path]),
            lambda path: bool(_USUAL_NAMES.fullmatch(_name(path))),
            lambda path: not _is_binary(inputs[path]),
            lambda path: not _STATE_NAMES.fullmatch(_name(path)),
            lambda path: inputs[path].ndim,
            lambda path: inputs[path].shape[1:].numel() > 1,
        ]
        if node_types := self._node_types(paths):
            return node_types
        sites = {path: self._with_siblings(path, paths) for path in paths}
        for preference in preferences:
            if len({sites[path] for path in paths}) > 1:
                best = max(map(preference, paths))
                paths = [path for path in paths if preference(path) == best]
        tied = list(dict.fromkeys(sites[path] for path in paths))
        if len(tied) == 1:
            return tied[0]
        names = [f"'{INPUT_PREFIX}{site.name}'" for site in tied]
        raise PMHError(
            f"`inject`: the encoder, {self._encoder}, has {len(tied)} inputs that are equally likely to be the "
            f"measurements: {', '.join(names)}. Pass one of them as `inject`. To perturb several, give each its "
            f"nuisance, as in `ByLayer({{{names[0]}: ..., {names[1]}: ...}})`."
        )

    def _with_siblings(self, path: str, candidates: list[str]) -> Site:
        """The list that ``path`` is in, if its items are samples or are views of the same samples."""
        pattern = _as_item_of_list(path)
        if pattern is None:
            return Site(path)
        site = self._list(pattern)
        items = site.paths_in(self._inputs)
        if not set(items) <= set(candidates) or len({self._inputs[item].ndim for item in items}) > 1:
            return Site(path)
        are_views = len(items) > 1 and self._inputs[path].ndim > 2 and not pattern.startswith("batch.")
        return site if site.holds_samples or are_views else Site(path)

    def _list(self, pattern: str) -> Site:
        """The items are samples if the first layer takes them stacked."""
        items = Site(pattern).paths_in(self._inputs)
        x, shape = self._inputs[items[0]], self._entries.get(items[0])
        if shape is None:
            return Site(pattern, holds_samples=x.ndim == 3)
        return Site(pattern, holds_samples=len(shape) > x.ndim or (shape[:1] == (len(items),) and len(x) != len(items)))

    def _node_types(self, paths: list[str]) -> Site | None:
        """In a heterogeneous graph, the features of the type of node that is predicted, or else of every type."""
        if not any(path.endswith(("')", "').edge_index")) for path in self._inputs):  # edge types are triples
            return None
        paths = [path for path in paths if last_name(path) == "x"] or paths
        parts = [path.split(".") for path in paths]
        differing = [index for index, names in enumerate(zip(*parts, strict=False)) if len(set(names)) > 1]
        if len(differing) != 1 or differing[0] == 0 or len(set(map(len, parts))) > 1:
            return None
        types = {path: names[differing[0]] for path, names in zip(paths, parts, strict=True)}
        ends = {name: node for name, node in self._trace.visits[0].outputs.items() if node in self._live}
        rows = {self._flow.nodes[node].shape[:1] for node in ends.values()}
        for predicted in (
            [path for path in paths if types[path] in map(last_name, ends)],
            [path for path in paths if last_name(path) == "x" and path.removesuffix("x") + "y" in self._inputs],
            [path for path in paths if self._inputs[path].shape[:1] in rows],
        ):
            if len(predicted) == 1:
                return Site(predicted[0])
        return Site(".".join("*" if index == differing[0] else name for index, name in enumerate(parts[0])))

    def _embedding(self) -> tuple[Visit | None, str]:
        """The embedding of the first input that has one and is no label, and that input's path."""
        visits = [visit for visit in self._trace.visits[1:] if isinstance(visit.module, EMBEDDINGS)]
        looked_up = {visit: self._flow.ancestors(visit.inputs.values()) for visit in visits}
        sources = {
            path: node for path, node in self._flow.sources.items() if not self._inputs[path].is_floating_point()
        }
        for path in (path for path in sources if not _is_label_or_mask(path)):
            # Positions may be computed from the ids as well, but by more steps.
            found = [visit for visit in visits if sources[path] in looked_up[visit]]
            if found:
                return min(found, key=lambda visit: len(looked_up[visit])), path
        # The encoder may make its ids itself, from texts.
        return next((visit for visit in visits if not looked_up[visit]), None), ""

    def _outranks(self, path: str, ids: str) -> bool:
        """Whether an input is more of a measurement than the ids are. Numbers beat categories, and lose to a text."""
        x = self._inputs[path]
        is_side_input = _is_binary(x) or _STATE_NAMES.fullmatch(_name(path))
        is_text = ids and self._inputs[ids].ndim > 1 and _TOKEN_NAMES.fullmatch(_name(ids))
        return not ids or not (is_side_input or (x.ndim < 3 and is_text))

    def _first_layers(self) -> dict[str, torch.Size]:
        """The inputs that reach a layer before they are mixed with anything learned, and their shapes there."""
        embeddings = [visit for visit in self._trace.visits if isinstance(visit.module, EMBEDDINGS)]
        results = {node for visit in (*self._trace.layers(), *embeddings) for node in visit.outputs.values()}
        carried = {node: {path} for path, node in self._flow.sources.items()}
        learned = self._flow.descendants(results)
        weighted = self._flow.descendants(node for layer in self._trace.layers() for node in layer.outputs.values())
        for index, node in enumerate(self._flow.nodes):
            if index in carried or index in results:
                continue
            is_joined = node.operation in _JOINING or (node.operation == "add" and index not in weighted)
            if is_joined or all(carried.get(p) or p not in learned for p in node.parents):
                carried[index] = set().union(*(carried.get(parent, ()) for parent in node.parents))
        entries = [node for layer in reversed(self._layers) for node in layer.inputs.values()]
        return {path: self._flow.nodes[node].shape for node in entries for path in carried.get(node, ())}

    def _is_lost(self, path: str) -> bool:
        return self._flow.sources[path] not in self._live

    def _is_bare(self) -> bool:
        return not self._trace.layers()


def _holds_numbers(x: Tensor) -> bool:
    is_image = x.dtype == torch.uint8 and x.ndim > 1
    return (x.is_floating_point() or is_image) and x.ndim > 0 and x.layout == torch.strided


def _is_binary(x: Tensor) -> bool:
    """Whether it looks like a mask, a one-hot label or a state that starts at zero."""
    return bool(((x == 0) | (x == 1) | (x <= -1e4)).all())


def _is_label_or_mask(path: str) -> bool:
    return is_named_like_a_label(path) or bool(_SIDE_NAMES.fullmatch(_name(path)))


def _name(path: str) -> str:
    """The last part of the path that is no index."""
    return next((part for part in reversed(path.split(".")) if not part.isdigit()), path)


def _as_item_of_list(path: str) -> str | None:
    """The path with ``*`` for its last index. One at the start is the place of an argument that has no name."""
    parts = path.split(".")
    index = max((index for index, part in enumerate(parts) if part.isdigit()), default=0)
    return ".".join([*parts[:index], "*", *parts[index + 1 :]]) if index else None
