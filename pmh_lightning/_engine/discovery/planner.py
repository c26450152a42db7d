"""Makes the plan from the encoder's first call."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from pmh_lightning._batches.labels import located_targets
from pmh_lightning._compat import AnyBatchNorm, AnyConvolution
from pmh_lightning._engine.call import Call
from pmh_lightning._engine.discovery.features import found_taps, named_taps
from pmh_lightning._engine.discovery.names import Selection
from pmh_lightning._engine.discovery.sites import choose_sites
from pmh_lightning._engine.discovery.trace import Trace
from pmh_lightning._engine.discovery.trials import MOST_DRAWS, Trials
from pmh_lightning._engine.discovery.usage import Usage, modules_outside
from pmh_lightning._engine.layers.lazy import refuse_lazy_layers
from pmh_lightning._engine.layers.padding import find_padding
from pmh_lightning._engine.layers.sharding import is_flattening_wrapper, is_sharded, units_of
from pmh_lightning._engine.plan import Encoder, Observations, Plan, Sites
from pmh_lightning.errors import PMHError, PMHWarning

#: Raises to refuse a plan. It may return a reason why the encoder must see whole batches.
Approve = Callable[[Plan, Observations], str | None]

_SMALLEST_LIKELY_SHARE = 0.1


@dataclass
class KnownStep:
    """What is known of the step around the encoder's call."""

    trainable: set[nn.Parameter] = field(default_factory=set)
    batch: Any = None
    #: While the encoder is frozen, it is its head that is watched.
    usages: dict[Encoder, Usage | None] = field(default_factory=dict)


def make_plan(selection: Selection, encoder: Encoder, call: Call, step: KnownStep, approve: Approve) -> Plan:
    """Leaves the model, the call's arguments and the random state as they were."""
    _refuse_opaque(encoder)
    if selection.layers is None and any(map(is_flattening_wrapper, selection.model.modules())):
        raise PMHError(
            "`layers`: FSDPStrategy flattens the weights of the layers that it wraps, so the head cannot be told from "
            "the rest. Pass the layer whose output is the features as `layers`."
        )
    model, inputs, trials = selection.model, call.tensors(), Trials(selection.model, call)
    trace, ever_called = _fullest_trace(trials, selection, encoder)
    usage = step.usages.get(encoder)
    sites = choose_sites(selection, encoder, inputs, trace, usage)
    outside = modules_outside(model, encoder, step.trainable)
    if selection.layers is None:
        taps = found_taps(selection, encoder, list(sites.values()), trace, usage, has_outside=bool(outside))
    else:
        taps = named_taps(selection, encoder, list(sites.values()), trace, ever_called)
    is_fed = any(tensor.requires_grad for tensor in inputs.values())
    feeding = set(model.parameters()) - set(encoder.module.parameters()) if is_fed else set()
    plan = Plan(
        model,
        encoder,
        call.parameters,
        sites,
        tuple(taps),
        find_padding(inputs, trace.aliases),
        tuple(module for module in encoder.module.modules() if isinstance(module, AnyBatchNorm)),
        trace.effects,
        trace.is_random,
        checkpointed=frozenset(visit.module for visit in trace.visits if visit.is_checkpointed),
        upstream={tap: feeding | trace.parameters_before(tap) for tap in taps},
        units=units_of(model),
    )
    plan, observations = trials.whole_batch(plan, trace)
    plan = trials.with_floats_for_bytes(trials.with_observers_silenced(plan))
    plan = replace(
        plan, located_targets=_located_targets(call, step.batch, usage, trace, observations.at_sites[None].shape)
    )
    why_whole = approve(plan, observations)
    if is_sharded(model):
        why_whole = why_whole or "every rank must run each pass through a sharded model"
    plan = trials.with_rows(plan, observations) if why_whole is None else plan.on_whole_batches(why_whole)
    if not selection.encoder_is_named and not any(map(is_flattening_wrapper, plan.units)):
        _warn_if_only_a_first_layer(model, encoder, outside)
    return plan


def find_sites(model: nn.Module, call: Call, places: Iterable[str | None]) -> Sites:
    """Where δ is added in a call of the whole model, for a client that needs no second pass."""
    selection = Selection(model, ("", None, None), list(places))
    return choose_sites(selection, selection.candidates[0], call.tensors(), Trials(model, call).trace(model), None)


def _fullest_trace(trials: Trials, selection: Selection, encoder: Encoder) -> tuple[Trace, set[nn.Module]]:
    """The trace that calls the most of the named layers, and every module that any trace called.

    An encoder that drops layers at random is traced again until each of them has been seen.
    """
    sites = {selection.modules[name] for name in (selection.inject, *selection.places) if name in selection.modules}
    named = sites | {selection.modules[name] for name in selection.layers or ()}
    traces, called = [], []
    for trials.draw in range(MOST_DRAWS):
        traces.append(trials.trace(encoder.module))
        called.append({visit.module for visit in traces[-1].visits})
        if not traces[0].is_random or (named <= set().union(*called) and any(sites <= seen for seen in called)):
            break
    trials.draw = max(range(len(traces)), key=lambda draw: (sites <= called[draw], len(named & called[draw])))
    return traces[trials.draw], set().union(*called)


def _located_targets(call: Call, batch: Any, usage: Usage | None, trace: Trace, images: torch.Size) -> str | None:
    """Without the batch, a model that gives a map is taken to learn from one."""
    outputs = {path: trace.flow.nodes[node].shape for path, node in trace.visits[0].outputs.items()}
    maps = {path for path, shape in outputs.items() if len(shape) == len(images) > 3 and min(shape[-2:]) > 1}
    is_dense = usage is not None and not usage.in_head and not maps.isdisjoint(usage.in_loss)
    found = located_targets(call.arguments(), images, is_dense)
    if batch is None:
        return found or ("masks" if any(outputs[path][-2:] == images[-2:] for path in maps) else None)
    return found or located_targets(batch, images, is_dense)


def _refuse_opaque(encoder: Encoder) -> None:
    if any(isinstance(module, torch.jit.ScriptModule) for module in encoder.module.modules()):
        raise PMHError(
            f"The encoder, {encoder}, holds TorchScript, whose layers cannot be hooked. Train the Python module, with "
            "`torch.compile` if you like, and script it afterwards."
        )
    refuse_lazy_layers(encoder.module, f"The encoder, {encoder},")


def _warn_if_only_a_first_layer(model: nn.Module, encoder: Encoder, outside: list[nn.Module]) -> None:
    """Warn if the encoder is only a first layer, as it is when the step calls its layers one by one."""
    owner_name = encoder.name.rpartition(".")[0]
    owner = model.get_submodule(owner_name)
    share = sum(p.numel() for p in encoder.module.parameters()) / sum(p.numel() for p in owner.parameters())
    starts_a_chain = isinstance(encoder.module, nn.Linear | AnyConvolution) and len(outside) > 1
    if share < _SMALLEST_LIKELY_SHARE or starts_a_chain:
        warnings.warn(
            f"The first submodule that the step calls, {encoder}, was taken as the whole encoder, but it looks like a "
            "first layer. If it is the encoder, pass it as `encoder`. Otherwise pass a method that runs all layers, "
            f"such as `encoder='{owner_name or 'backbone'}.forward_features'`.",
            PMHWarning,
            stacklevel=1,
        )
