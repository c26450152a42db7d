"""Where δ is added and where φ is read, from the user's names or from a trace."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from pmh_lightning._batches.nested import last_name
from pmh_lightning._engine.discovery.names import EMBEDDINGS, INPUT_PREFIX, Selection
from pmh_lightning._engine.discovery.trace import Trace, own_parameters
from pmh_lightning._engine.layers.sharding import is_sharded
from pmh_lightning._engine.plan import Encoder, Site, Sites, Tap, Visit
from pmh_lightning.errors import PMHError, choices_hint

_NOT_INPUTS = {"y", "label", "labels", "target", "targets", "mask", "weight", "weights", "length", "lengths"}


def choose_sites(selection: Selection, encoder: Encoder, inputs: Mapping[str, Tensor], trace: Trace) -> Sites:
    names = {None: selection.inject} | {name: name for name in selection.places}
    return {key: _site(selection, name, encoder, inputs, trace) for key, name in names.items()}


def _site(
    selection: Selection, inject: str | None, encoder: Encoder, inputs: Mapping[str, Tensor], trace: Trace
) -> Site:
    floats = [path for path, x in inputs.items() if x.is_floating_point() and x.ndim > 0 and x.layout == torch.strided]
    if inject is not None and inject.startswith(INPUT_PREFIX):
        name = inject.removeprefix(INPUT_PREFIX)
        for path in floats:
            if path == name or path.endswith(f".{name}"):
                return Site(path)
        hint = choices_hint(inject, [INPUT_PREFIX + path for path in floats])
        raise PMHError(f"`inject`: the encoder, {encoder}, has no dense floating-point input {name!r}. {hint}")
    if inject is not None:
        module = selection.modules[inject]
        _last_visit("inject", inject, module, encoder, trace)
        return Site(inject, module)

    floats = [path for path in floats if last_name(path).rpartition("_")[2] not in _NOT_INPUTS]
    embeddings = [visit for visit in trace.visits[1:] if isinstance(visit.module, EMBEDDINGS)]
    if any(next(iter(inputs)) in visit.embedded_inputs for visit in embeddings):
        floats = []  # what follows token ids is a state or a mask
    if any(x.layout != torch.strided and last_name(path) == "x" for path, x in inputs.items()):
        floats = []  # what follows sparse features describes a graph
    if floats and _is_in_list_of_rows(floats[0], inputs):
        raise PMHError(
            f"`inject`: the encoder, {encoder}, takes a list of tensors, and δ is added to one tensor. Pass the name "
            f"of the submodule that joins them as `inject`, or one of them, such as '{INPUT_PREFIX}{floats[0]}'."
        )
    if floats:
        return Site(floats[0])
    if not embeddings:
        found = ", ".join(
            f"{path} ({'sparse' if tensor.layout != torch.strided else tensor.dtype})"
            for path, tensor in inputs.items()
        )
        raise PMHError(
            f"`inject`: the encoder, {encoder}, has no dense floating-point input and runs no embedding; it takes "
            f"{found}. Pass the submodule whose output should get δ as `inject`, or an `encoder` that starts after it."
        )
    module = next((v for path in inputs for v in embeddings if path in v.embedded_inputs), embeddings[0]).module
    return Site(selection.name_of(module), module)


def choose_taps(
    selection: Selection,
    encoder: Encoder,
    sites: list[Site],
    trace: Trace,
    ever_called: set[nn.Module],
    head_is_outside: bool,
) -> list[Tap]:
    """Choose where the features are read, in the order in which they run, after any dropped at random."""
    ticks = {site: 0 if site.module is None else trace.visits_of(site.module)[0].end for site in sites}
    site = max(ticks, key=ticks.__getitem__)
    injected = ticks[site]
    if selection.layers is None:
        head = None if head_is_outside else _head(trace, injected)
        if head is not None:
            others = _alternatives(head.module, encoder, trace)
            return [Tap(selection.name_of(head.module), head.module, reads_input=True, alternatives=others)]
    names = selection.layers or [encoder.name]
    dropped = [n for n in names if selection.modules[n] in ever_called and not trace.visits_of(selection.modules[n])]
    ends = {n: _last_visit("layers", n, selection.modules[n], encoder, trace).end for n in names if n not in dropped}
    for name, end in ends.items():
        if end <= injected:
            raise PMHError(
                f"`layers`: {name!r} has finished by the time that δ is added to {site}, so δ cannot move it. Pass a "
                "later layer as `layers`, or an earlier place as `inject`."
            )
    return [Tap(name, selection.modules[name]) for name in (*dropped, *sorted(ends, key=ends.__getitem__))]


def modules_outside(model: nn.Module, encoder: Encoder, trainable: set[nn.Parameter]) -> list[nn.Module]:
    """The submodules beside the encoder that learn a weight matrix, and so may be its head. Copies of it are not."""
    own = list(encoder.module.parameters())
    shapes = [p.shape for p in own]
    learned = (trainable or set(model.parameters())) - set(own)
    if is_sharded(model):  # FSDP may have swapped them since the step began
        learned = {p for p in model.parameters() if p.requires_grad} - set(own)

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for module in parent.children():
            parameters = list(module.parameters())
            is_copy = len(own) > 2 and [p.shape for p in parameters] == shapes  # a teacher, or a moving average
            if module is encoder.module or isinstance(module, Metric | EMBEDDINGS) or is_copy:
                continue
            if any(inner is encoder.module for inner in module.modules()):
                yield from search(module)
            elif any(p.ndim > 1 and p in learned for p in parameters):
                yield module

    return [] if model is encoder.module else list(search(model))


def _alternatives(head: nn.Module, encoder: Encoder, trace: Trace) -> tuple[nn.Module, ...]:
    """Layers that did not run and take the same features, as the other heads of a multi-task model do."""

    def kind(module: nn.Module) -> tuple[type, list[torch.Size]]:
        return type(module), [p.shape[1:] for p in module.parameters(recurse=False)]

    return tuple(m for m in encoder.module.modules() if kind(m) == kind(head) and not trace.visits_of(m))


def _head(trace: Trace, injected: int) -> Visit | None:
    """The last layer to apply a weight matrix, unless no other layer with parameters comes before it."""
    weighted = [visit for visit in trace.visits[1:] if own_parameters(visit.module)]
    for visit in reversed(weighted):
        if not isinstance(visit.module, EMBEDDINGS) and any(p.ndim > 1 for p in own_parameters(visit.module)):
            return visit if any(injected < other.end < visit.start for other in weighted) else None
    return None


def _last_visit(argument: str, name: str, module: nn.Module, encoder: Encoder, trace: Trace) -> Visit:
    visits = trace.visits_of(module)
    if not visits:
        raise PMHError(
            f"`{argument}`: {name!r} is not called when the encoder, {encoder}, runs. Name a submodule that is; for "
            f"the items of a ModuleList, write '{name}.*'."
        )
    return visits[-1]


def _is_in_list_of_rows(path: str, inputs: Mapping[str, Tensor]) -> bool:
    """Whether it is one of a list of samples, as detection models take their images.

    A pair of inputs and targets is no such list, since they differ in their number of dimensions.
    """
    parent, _, index = path.rpartition(".")
    sibling = inputs.get(f"{parent}.1")
    return (
        index == "0" and sibling is not None and sibling.is_floating_point() and sibling.ndim == inputs[path].ndim > 2
    )
