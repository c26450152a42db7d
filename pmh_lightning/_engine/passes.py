"""The user's pass through the encoder, and further passes that differ from it in δ alone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._batches.nested import first_argument, tensors_in
from pmh_lightning._batches.pooling import first_features
from pmh_lightning._engine.call import Call
from pmh_lightning._engine.current_pass import own_pass, running
from pmh_lightning._engine.edits import Edit, edited
from pmh_lightning._engine.effects import Effects
from pmh_lightning._engine.layers.batch_norm import BatchStatistics
from pmh_lightning._engine.layers.hooks import silenced
from pmh_lightning._engine.layers.sharding import closed_afterwards, with_weights_for_backward
from pmh_lightning._engine.patching import Patch, StopPass
from pmh_lightning._engine.plan import Plan, Tap
from pmh_lightning._engine.sandbox import muted
from pmh_lightning._engine.tolerance import last_bits_shaken
from pmh_lightning.errors import PMHError
from pmh_lightning.randomness import RandomState


class Passes:
    """One call of the encoder by the user's step.

    Later passes take ``rows`` of the batch, or all of it. Their features have a gradient only if ``differentiable``.
    """

    def __init__(self, plan: Plan, call: Call, rows: Tensor | None = None, *, differentiable: bool = False) -> None:
        self._plan, self._call, self._rows, self._differentiable = plan, call, rows, differentiable
        self._spare = call.cut(plan.row_inputs, rows)
        self._effects = Effects(plan, call)
        self._statistics = BatchStatistics(plan.batch_norms, differentiable)
        self._device = call.device()
        self._first = _Reader(plan)
        self._drawn: RandomState | None = None

    @property
    def taps(self) -> list[Tap]:
        """The layers that the user's pass read. An encoder that drops layers at random may have skipped some."""
        return self._first.taps()

    def inputs(self) -> dict[str, Tensor]:
        """The clean tensors among the encoder's arguments, for ``rows``, each under its dotted path."""
        return self._spare.tensors()

    @contextmanager
    def first(self, edits: Iterable[Edit] = (), watch: Callable[[Tensor], None] | None = None) -> Iterator[Call]:
        """Yields the user's call, hooked, for the caller to run. ``watch`` is shown each layer's own tensor."""
        self._first.watch = watch
        random_state = RandomState(self._device)
        if self._plan.is_random:
            # cuDNN's recurrent dropout is reseeded only when the state is set.
            RandomState(self._device, only_torch=True).restore()
        with ExitStack() as hooks:
            self._statistics.record(hooks)
            yield self._first.attach(hooks.enter_context(edited(self._plan.sites, self._call, edits)), hooks)
        self._drawn = random_state.of_drawn() or (random_state if self._plan.is_random else None)

    def revised_plan(self) -> Plan | None:
        """A new plan if the user's pass did something unforeseen, which a second pass could not match this time."""
        plan = self._plan
        if self._drawn is not None and not plan.is_random:  # dropout was switched on after the first batch
            plan = plan.with_randomness()
        if written := self._effects.unforeseen():
            plan = plan.with_written(written)
        return None if plan is self._plan else plan

    def first_features(self) -> list[Tensor]:
        """φ in the user's pass, for ``rows``. It can be taken once."""
        features = self._first.features()
        if self._rows is not None:
            features = [layer.index_select(0, self._rows) for layer in features]
        return self._without_padding(features, self._spare)

    def second(self, edits: Iterable[Edit] = (), *, is_last: bool = False) -> list[Tensor]:
        """φ for ``rows`` from a pass of its own, which has no effects and ends at the last layer that is read."""
        features = self._second(self._spare if is_last else self._spare.copy(), edits)
        if self._rows is None:
            self._first.require_same_shapes(features)
        return features

    def second_with_other_rounding(self) -> list[Tensor]:
        """φ from a pass like ``second``, in which each layer's output is off by its last bit."""
        return self._second(self._spare.copy(), (), last_bits_shaken(self._plan.encoder.module))

    def second_on(self, other: Call) -> list[Tensor]:
        """φ from a pass like ``second``, but with the arguments of another call of the same encoder."""
        return self._second(replace(self._call, args=other.args, kwargs=other.kwargs), ())

    def _second(
        self, inputs: Call, edits: Iterable[Edit], hooks: AbstractContextManager[None] | None = None
    ) -> list[Tensor]:
        plan, is_recorded = self._plan, self._differentiable or self._plan.needs_autograd
        # Leaving a checkpointed block half-way would break its recomputation.
        stop_after = None if is_recorded and plan.checkpointed else self._first.reads
        with (
            own_pass(self._rows),
            torch.set_grad_enabled(is_recorded),
            self._effects.rewound(),
            muted(plan.model),
            hooks or nullcontext(),
            silenced(plan.observers),
            self._drawn.replayed() if self._drawn else nullcontext(),
            self._replaying(inputs, edits, stop_after) as (call, read),
            closed_afterwards(plan.units),
            suppress(StopPass),
        ):
            call.run()
        return read() if self._differentiable or not is_recorded else [layer.detach() for layer in read()]

    @contextmanager
    def in_second_step(self, call: Call, edits: Iterable[Edit]) -> Iterator[tuple[Call, Callable[[], list[Tensor]]]]:
        """For a step that is run again in a sandbox. Yields its ``call``, hooked, and a function that gives its φ."""
        self._effects.substitute_written_tensors()
        with self._replaying(call, edits, None) as hooked:
            yield hooked

    @contextmanager
    def _replaying(
        self, call: Call, edits: Iterable[Edit], stop_after: int | None
    ) -> Iterator[tuple[Call, Callable[[], list[Tensor]]]]:
        reader = _Reader(self._plan, stop_after)
        with ExitStack() as hooks:
            self._statistics.replay(hooks)
            hooked = reader.attach(hooks.enter_context(edited(self._plan.sites, call, edits)), hooks)
            yield hooked, lambda: self._without_padding(reader.features(), call)

    def _without_padding(self, features: list[Tensor], call: Call) -> list[Tensor]:
        if self._plan.padding is None:
            return features
        inputs = call.tensors()
        return [self._plan.padding.removed(layer, inputs) for layer in features]


class _Reader:
    """Reads φ in one pass. Of a module that is called twice, the last call counts."""

    def __init__(self, plan: Plan, stop_after: int | None = None) -> None:
        self._plan, self._stop_after = plan, stop_after
        self._pass = running.now
        self._features: list[Tensor | None] = [None] * len(plan.taps)
        self._was_read = [False] * len(plan.taps)
        self._shapes: dict[int, torch.Size] = {}
        self.reads = 0
        self.watch: Callable[[Tensor], None] | None = None

    def attach(self, call: Call, hooks: ExitStack) -> Call:
        for index, tap in enumerate(self._plan.taps):
            read = partial(self._read_input if tap.reads_input else self._read_output, index)
            if tap.module is self._plan.encoder.module:
                call = replace(call, function=partial(read, call.function))
            else:
                for module in (tap.module, *tap.alternatives):
                    hooks.enter_context(Patch(module, "forward", read))
        return call

    def taps(self) -> list[Tap]:
        for tap, was_read in zip(self._plan.taps, self._was_read, strict=True):
            if not was_read and not (self._plan.is_random and not tap.reads_input):
                raise PMHError(
                    f"`layers`: {tap.name!r} did not run in this call of the encoder, though it did in the first. "
                    "Name layers that every call runs."
                )
        return [tap for tap, was_read in zip(self._plan.taps, self._was_read, strict=True) if was_read]

    def features(self) -> list[Tensor]:
        """Hand over the features and forget them, so that the reader does not keep their graph alive."""
        self.taps()
        features, self._features = self._features, []
        return [layer for layer in features if layer is not None]

    def require_same_shapes(self, others: list[Tensor]) -> None:
        for (index, shape), other in zip(sorted(self._shapes.items()), others, strict=False):
            if other.shape != shape:
                raise PMHError(
                    f"`layers`: the features, {self._plan.taps[index]}, have the shape {tuple(shape)} in one pass and "
                    f"{tuple(other.shape)} in the other. The model chooses them by what it sees, as a detector does "
                    "its regions, so they cannot be compared. Pass an earlier layer, such as the backbone, as `layers`."
                )

    def _read_input(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._keep(index, (args, kwargs) if self._plan.taps[index].path is None else first_argument(args, kwargs))
        return forward(*args, **kwargs)

    def _read_output(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        self._keep(index, output)
        return output

    def _keep(self, index: int, value: Any) -> None:
        if running.now is not self._pass:
            return
        tap = self._plan.taps[index]
        source = first_features(value if tap.path is None else dict(tensors_in(value)).get(tap.path), tap)[1]
        if self.watch is not None:
            self.watch(source)
        # A copy, as an in-place ReLU may follow. Cutting samples here would save a tensor for the backward pass, which
        # the recomputation of a checkpointed block would then miss.
        features = source.clone()
        self._shapes[index] = features.shape
        self._features[index] = with_weights_for_backward(features, self._plan.units)
        self._was_read[index] = True
        self.reads += 1
        if self.reads == self._stop_after:
            raise StopPass
