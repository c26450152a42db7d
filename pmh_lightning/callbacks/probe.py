"""Plans a second pass from the encoder's first call, and tries the plan before it is trusted."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from pmh_lightning._batches.nested import last_name
from pmh_lightning.callbacks.call import Call
from pmh_lightning.callbacks.defaults import choose_site, choose_taps, modules_outside
from pmh_lightning.callbacks.injection import Change
from pmh_lightning.callbacks.padding import find_padding
from pmh_lightning.callbacks.passes import Passes
from pmh_lightning.callbacks.plan import Plan, Tap
from pmh_lightning.callbacks.repeats import repeating
from pmh_lightning.callbacks.sandbox import sandboxed
from pmh_lightning.callbacks.selection import Encoder, Selection
from pmh_lightning.callbacks.trace import Trace, Visit
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.nuisance.placed import placements

_SMALLEST_LIKELY_SHARE = 0.1


@dataclass(frozen=True)
class Findings:
    """What a callback needs to know, besides the plan, to accept or refuse an encoder."""

    #: The tensor at each of the plan's sites.
    injected: dict[str | None, Tensor]
    shapes: dict[Tap, torch.Size]
    checkpointed: set[nn.Module]
    visits: list[Visit]

    def check(self, nuisance: Nuisance, plan: Plan) -> None:
        """Raise if ``nuisance`` does not suit the places where it is added."""
        for place in placements(nuisance):
            place.nuisance.check(self.injected[place.layer])
            site = plan.site_at(place.layer)
            if place.tokens is not None and not isinstance(site.module, nn.Embedding):
                raise PMHError(f"AtTokens: δ is added to {site}, which is no nn.Embedding. Name one as inject.")


Approve = Callable[[Plan, Findings], None]


def probe(selection: Selection, encoder: Encoder, call: Call, trainable: set[nn.Parameter], approve: Approve) -> Plan:
    """Leaves the model, the call's arguments and the random state as they were."""
    _refuse_opaque(encoder)
    inputs = call.tensors()
    device = next(iter(inputs.values())).device

    @contextmanager
    def trial() -> Iterator[Call]:
        with sandboxed(selection.model, device), repeating():
            yield call.map(lambda path, tensor: tensor.clone())
        torch.clear_autocast_cache()  # weights that were cast without gradient must not reach the real pass

    with trial() as copy:
        trace = Trace(selection.model, encoder.module, copy)
    names = {None: selection.inject} | {name: name for name in selection.places}
    sites = {key: choose_site(selection, name, encoder, inputs, trace) for key, name in names.items()}
    checkpointed = {visit.module for visit in trace.visits if visit.is_checkpointed}
    outside = modules_outside(selection.model, encoder, trainable)
    taps = choose_taps(selection, encoder, list(sites.values()), trace, head_is_outside=bool(outside))
    feeding = set(selection.model.parameters()) - set(encoder.module.parameters())
    if not any(tensor.requires_grad for tensor in inputs.values()):
        feeding.clear()
    plan = Plan(
        selection.model,
        encoder,
        call.parameters,
        sites,
        taps,
        find_padding(inputs, trace.aliases),
        [module for module in encoder.module.modules() if isinstance(module, _BatchNorm)],
        trace.moving_buffers,
        trace.stateful,
        trace.is_random,
        is_checkpointed=bool(checkpointed),
        upstream={tap: feeding | trace.parameters_before(tap) for tap in taps},
    )
    with trial() as copy:
        findings = _try_whole_batch(plan, copy, checkpointed, trace.visits)
    approve(plan, findings)
    if plan.why_whole is None:
        with trial() as copy:
            _try_rows(plan, copy, findings)
    if not selection.encoder_is_named:
        _warn_if_only_a_first_layer(selection.model, encoder, outside)
    return plan


def _try_whole_batch(plan: Plan, call: Call, checkpointed: set[nn.Module], visits: list[Visit]) -> Findings:
    injected: dict[str | None, Tensor] = {}

    def note(layer: str | None, value: Tensor) -> Tensor:
        injected[layer] = value.detach().clone()
        return value.clone()

    passes = Passes(plan, call, None, differentiable=False)
    with passes.first([Change(partial(note, layer), layer) for layer in plan.sites]) as hooked:
        hooked.run()
    # Without its graph, or the trial would need more memory than any step.
    features = [layer.detach() for layer in passes.first_features()]
    if not _agree(features, passes.repeat()):
        raise PMHError(
            f"The encoder, {plan.encoder}, gives other features when it is run twice on one batch, so their movement "
            "would not be due to δ. It may carry state from call to call, or draw from a generator of its own. "
            "Name the part of it that does neither as encoder."
        )
    shapes = {tap: layer.shape for tap, layer in zip(plan.taps, features, strict=True)}
    return Findings(injected, shapes, checkpointed, visits)


def _try_rows(plan: Plan, call: Call, findings: Findings) -> None:
    """Have the plan cut rows out of batches if a pass over some rows gives what the whole batch gave for them."""
    inputs, count = call.tensors(), len(findings.injected[None])
    # An index that points at a row that was cut would be fatal on a GPU, so it is never tried.
    has_indices = any(
        last_name(path) == "edge_index"
        or (t.dtype in (torch.int32, torch.int64) and t.ndim and len(t) not in (1, count))
        for path, t in inputs.items()
    )
    may_have_rows = not has_indices and all(shape[0] == count for shape in findings.shapes.values())
    plan.row_inputs = [path for path, tensor in inputs.items() if tensor.shape[:1] == (count,)]
    if plan.is_random:
        plan.take_whole_batches("it draws random numbers, as dropout does")
    elif count < 2:
        plan.take_whole_batches("its first batch has one row")
    elif not (may_have_rows and plan.row_inputs and _rows_are_independent(plan, call, count)):
        plan.take_whole_batches("its rows cannot be run apart from each other")


def _rows_are_independent(plan: Plan, call: Call, count: int) -> bool:
    rows = torch.arange(count - 1, 0, -2, device=call.tensors()[plan.row_inputs[0]].device)
    passes = Passes(plan, call, rows, differentiable=False)
    with torch.no_grad(), passes.first() as hooked:
        hooked.run()
    try:
        return _agree(passes.first_features(), passes.repeat())
    except Exception:  # whatever the model raises when its inputs no longer fit together
        return False


def _agree(expected: list[Tensor], found: list[Tensor]) -> bool:
    """To rounding. Features that are not finite are reported elsewhere."""
    for a, b in zip(expected, found, strict=True):
        is_half = a.element_size() < 4 or torch.is_autocast_enabled(a.device.type)
        tolerance = 0.1 if is_half else 5e-3 if a.is_cuda else 1e-3  # a GPU may multiply in TF32
        if a.shape != b.shape or (a.float() - b.float()).norm() > tolerance * a.float().norm():
            return False
    return True


def _refuse_opaque(encoder: Encoder) -> None:
    if any(isinstance(module, torch.jit.ScriptModule) for module in encoder.module.modules()):
        raise PMHError(
            f"The encoder, {encoder}, holds TorchScript, whose layers cannot be hooked. "
            "Train the Python module, with torch.compile if you like, and script it afterwards."
        )
    if any(map(nn.parameter.is_lazy, [*encoder.module.parameters(), *encoder.module.buffers()])):
        raise PMHError(f"The encoder, {encoder}, has lazy layers with no size yet. Run one batch through it first.")


def _warn_if_only_a_first_layer(model: nn.Module, encoder: Encoder, outside: list[nn.Module]) -> None:
    """That is all that is seen of layers that are called one by one, from the step or from a method."""
    owner_name = encoder.name.rpartition(".")[0]
    owner = model.get_submodule(owner_name)
    share = sum(p.numel() for p in encoder.module.parameters()) / sum(p.numel() for p in owner.parameters())
    starts_a_chain = isinstance(encoder.module, nn.Linear | nn.modules.conv._ConvNd) and len(outside) > 1
    if share < _SMALLEST_LIKELY_SHARE or starts_a_chain:
        warnings.warn(
            f"The first submodule that the step calls, {encoder}, was taken as the whole encoder, but it looks like a "
            "first layer. If it is the encoder, name it as encoder. Otherwise name a method that runs all the layers: "
            f"encoder='{owner_name or 'backbone'}.forward_features', for example.",
            PMHWarning,
            stacklevel=1,
        )
