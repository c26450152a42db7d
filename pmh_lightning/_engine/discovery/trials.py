"""A second pass is tried before it is trusted. No trial changes the model, its arguments or the random state."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from pmh_lightning._batches.nested import last_name
from pmh_lightning._engine.call import Call
from pmh_lightning._engine.current_pass import own_pass
from pmh_lightning._engine.discovery.trace import Trace
from pmh_lightning._engine.edits import Edit
from pmh_lightning._engine.layers import caches
from pmh_lightning._engine.layers.hooks import possible_observers
from pmh_lightning._engine.passes import Passes
from pmh_lightning._engine.plan import Observations, Plan
from pmh_lightning._engine.sandbox import Sandbox, sandboxed
from pmh_lightning._engine.tolerance import are_close, rounding_slack
from pmh_lightning.errors import PMHError
from pmh_lightning.randomness import derive_seed, forked

#: How often an encoder that drops layers at random is run in search of one that it has not called yet.
MOST_DRAWS = 32


class Trials:
    """Trial passes on copies of one call. ``draw`` chooses their random numbers; 0 leaves those as they stand."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        self._model, self._call = model, call
        self.draw = 0

    def trace(self, encoder: nn.Module) -> Trace:
        with self._trial() as (call, sandbox):
            return Trace(encoder, call, sandbox)

    def whole_batch(self, plan: Plan, trace: Trace) -> tuple[Plan, Observations]:
        """Raises unless a second pass over the batch gives the features of the first."""
        try:
            return plan, self._observed(plan, trace)
        except RuntimeError as error:
            if "grad" not in str(error):
                raise
        plan = replace(plan, needs_autograd=True)
        return plan, self._observed(plan, trace)

    def with_observers_silenced(self, plan: Plan) -> Plan:
        """Leave the watching hooks out of later passes, if the features move in the same way without them.

        That has to be tried, since the model may read what a hook stores.
        """
        if not (observers := possible_observers(plan.encoder.module)):
            return plan
        found = []
        for candidate in (plan, replace(plan, observers=observers)):
            with self._trial() as (call, _):
                try:
                    found.append(_after_first(candidate, call).second([Edit(_moved, name) for name in plan.sites]))
                except Exception:  # whatever the model raises when it misses a hook, or dislikes the input
                    return plan
        return candidate if _agree(*found) else plan

    def with_floats_for_bytes(self, plan: Plan) -> Plan:
        """Bytes have no derivative, so the plan notes where the encoder takes their values as floats."""
        inputs, sites = self._call.tensors(), dict(plan.sites)
        for name, site in plan.sites.items():
            if site.module is None and inputs[site.paths_in(inputs)[0]].dtype == torch.uint8:
                sites[name] = replace(site, takes_floats=self._takes_floats(plan, site.paths_in(inputs)))
        return replace(plan, sites=sites)

    def with_rows(self, plan: Plan, observations: Observations) -> Plan:
        """The plan cuts samples out of batches if a pass over some samples gives what the whole batch gave for them."""
        inputs, count = self._call.tensors(), len(observations.at_sites[None])
        cut = replace(plan, row_inputs=tuple(path for path, x in inputs.items() if x.shape[:1] == (count,)))
        if any(site.is_several for site in plan.sites.values()):
            return plan.with_randomness() if plan.is_random else plan.on_whole_batches("δ is added to several tensors")
        has_rows = cut.row_inputs and all(shape[0] == count for shape in observations.shapes.values())
        # An index that points at a sample that was cut would be fatal on a GPU, so it is never tried.
        is_linked = caches.is_given_one(self._call) or any(_links_rows(*item, count) for item in inputs.items())
        may_be_apart = count > 1 and has_rows and not is_linked
        site = plan.sites[None]
        samples = site.name if site.module is None and site.name in cut.row_inputs else next(iter(cut.row_inputs), None)
        if plan.is_random:
            are_apart = may_be_apart and self._others_hold_still(plan, observations, count)
            return replace(plan, sample_input=samples if are_apart else None).with_randomness()
        if count < 2:
            return plan.on_whole_batches("its first batch has one sample")
        if may_be_apart and self._rows_are_independent(cut, count):
            return replace(cut, sample_input=samples)
        return plan.on_whole_batches("its samples cannot be run apart from each other")

    @contextmanager
    def _trial(self) -> Iterator[tuple[Call, Sandbox]]:
        copy, device = self._call.map(lambda path, tensor: tensor.clone()), self._call.device()
        with (
            sandboxed(self._model, device, caches.objects_in(copy).popitem()[1]) as sandbox,
            own_pass(),
            forked(device, derive_seed(self.draw) if self.draw else None),
        ):
            yield copy, sandbox
        torch.clear_autocast_cache()  # weights that were cast without gradient must not reach the real pass

    def _observed(self, plan: Plan, trace: Trace) -> Observations:
        at_sites: dict[str | None, Tensor] = {}

        def note(layer: str | None, value: Tensor) -> Tensor:
            at_sites[layer] = value.detach().clone()
            return value.clone()

        with self._trial() as (call, _):
            passes = _after_first(plan, call, edits=[Edit(partial(note, layer), layer) for layer in plan.sites])
            # Without its graph, or the trial would need more memory than any step.
            features = [layer.detach() for layer in passes.first_features()]
            if not _is_repeated(features, passes):
                raise PMHError(
                    f"The encoder, {plan.encoder}, gives other features when it is run twice on one batch, so their "
                    "movement would not be due to δ. It may draw from a generator of its own, or keep state where it "
                    "cannot be put back, such as in an array. Pass the part of it that does neither as `encoder`."
                )
        return Observations(
            at_sites, {tap: x.shape for tap, x in zip(passes.taps, features, strict=True)}, trace.visits
        )

    def _takes_floats(self, plan: Plan, paths: list[str]) -> bool:
        with self._trial() as (call, _):
            floats, passes = call.map(lambda path, x: x.float() if path in paths else x), _after_first(plan, call)
            try:
                return _agree(passes.second(), passes.second_on(floats))
            except Exception:  # whatever the model raises when it misses its bytes
                return False

    def _rows_are_independent(self, plan: Plan, count: int) -> bool:
        with self._trial() as (call, _):
            rows = torch.arange(count - 1, 0, -2, device=call.tensors()[plan.row_inputs[0]].device)
            passes = _after_first(plan, call, rows)
            try:
                return _agree([layer.detach() for layer in passes.first_features()], passes.second())
            except Exception:  # whatever the model raises when its inputs no longer fit together
                return False

    def _others_hold_still(self, plan: Plan, observations: Observations, count: int) -> bool:
        """Whether a change of every other sample leaves the features of the rest as they were."""
        if any(len(x) != count for x in observations.at_sites.values()):
            return False

        def every_other_moved(x: Tensor) -> Tensor:
            changed = x.clone()
            changed[::2] = _moved(x[::2].contiguous())
            return changed

        with self._trial() as (call, _):
            passes = _after_first(replace(plan, padding=None), call)
            try:
                moved = passes.second([Edit(every_other_moved, name) for name in plan.sites])
                return _agree([x[1::2] for x in passes.second()], [x[1::2] for x in moved])
            except Exception:  # whatever the model raises when it dislikes the input
                return False


def _after_first(plan: Plan, call: Call, rows: Tensor | None = None, edits: list[Edit] | None = None) -> Passes:
    passes = Passes(plan, call, rows)
    with passes.first(edits or ()) as hooked:
        hooked.run()
    return passes


def _is_repeated(features: list[Tensor], passes: Passes) -> bool:
    """A second pass runs other kernels than the first, so they agree only as far as the model's own rounding allows."""
    second = passes.second()
    if _agree(features, second):
        return True
    # Randomness that is not replayed would pass for rounding, but shows between two passes with the same kernels.
    if len(features) != len(second) or not _agree(second, passes.second()):
        return False
    return all(map(are_close, features, second, map(rounding_slack, second, passes.second_with_other_rounding())))


def _links_rows(path: str, x: Tensor, count: int) -> bool:
    is_index = x.dtype in (torch.int32, torch.int64) and x.ndim > 0 and len(x) not in (1, count)
    return is_index or last_name(path) == "edge_index" or x.layout != torch.strided


def _moved(x: Tensor) -> Tensor:
    return 0.5 * (x + x.flatten().roll(1).view_as(x).abs()) + 0.01


def _agree(expected: list[Tensor], found: list[Tensor]) -> bool:
    return len(expected) == len(found) and all(map(are_close, expected, found))
