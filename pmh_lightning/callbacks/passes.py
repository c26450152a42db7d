"""The user's pass through the encoder, and further passes that differ from it in δ alone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._batches.pooling import first_features
from pmh_lightning._core.randomness import RandomState
from pmh_lightning.callbacks.batch_norm import BatchStatistics
from pmh_lightning.callbacks.call import Call
from pmh_lightning.callbacks.injection import Edit, inject
from pmh_lightning.callbacks.patching import Patch, substituted
from pmh_lightning.callbacks.plan import Plan
from pmh_lightning.callbacks.repeats import repeat_state, repeating
from pmh_lightning.callbacks.sandbox import attributes_kept, muted
from pmh_lightning.errors import PMHError


class Passes:
    """One call of the encoder by the user's step. ``rows`` are the ones that later passes take; None is all."""

    def __init__(self, plan: Plan, call: Call, rows: Tensor | None, *, differentiable: bool) -> None:
        self._plan, self._call, self._rows = plan, call, rows
        self._differentiable = differentiable
        self._spare = call.cut(plan.row_inputs, rows)
        self._statistics = BatchStatistics(plan.batch_norms, differentiable)
        self._buffers = [(module, name, module._buffers[name].clone()) for module, name in plan.moving_buffers]  # type: ignore[union-attr]
        self._random_state = RandomState(next(iter(call.tensors().values())).device)
        self._first = _Reader(plan)
        self.drew_random_numbers = False

    @contextmanager
    def first(self, edit: Edit | None = None) -> Iterator[Call]:
        """Yields the user's call, hooked, for the caller to run."""
        with ExitStack() as hooks:
            self._statistics.record(hooks)
            if self._plan.is_random:
                self._random_state.restore()  # cuDNN's recurrent dropout is reseeded only when the state is set
            yield self._first.attach(inject(self._plan, self._call, edit, hooks), hooks)
        self.drew_random_numbers = self._plan.is_random or self._random_state.has_advanced()

    def first_features(self) -> list[Tensor]:
        """φ in the user's pass, for ``rows``. It can be taken once."""
        features = self._first.features()
        if self._rows is not None:
            features = [layer.index_select(0, self._rows) for layer in features]
        return self._without_padding(features)

    def repeat(self, edit: Edit | None = None, *, is_last: bool = False) -> list[Tensor]:
        """φ for ``rows`` from a pass of its own, which ends at the last layer that is read."""
        inputs = self._spare if is_last else self._spare.cut((), None)  # an encoder may change them in place
        # Leaving a checkpointed block half-way would break its recomputation.
        runs_to_end = self._differentiable and self._plan.is_checkpointed
        with (
            repeating(self._rows),
            attributes_kept(self._plan.stateful),
            muted(self._plan.model),
            torch.set_grad_enabled(self._differentiable),
            self._random_state.replayed() if self.drew_random_numbers else nullcontext(),
            self.again(inputs, edit, None if runs_to_end else self._first.reads) as (call, read),
            suppress(_EnoughRead),
        ):
            call.run()
        return read()

    @contextmanager
    def again(
        self, call: Call, edit: Edit | None, stop_after: int | None = None
    ) -> Iterator[tuple[Call, Callable[[], list[Tensor]]]]:
        """Yields ``call`` hooked to meet the first pass's statistics and buffers, and a function that gives its φ."""
        reader = _Reader(self._plan, stop_after)
        with ExitStack() as hooks:
            self._statistics.replay(hooks)
            for module, name, value in self._buffers:
                hooks.enter_context(substituted(module._buffers, {name: value.clone()}))
            hooked = reader.attach(inject(self._plan, call, edit, hooks), hooks)
            yield hooked, lambda: self._without_padding(reader.features())

    def _without_padding(self, features: list[Tensor]) -> list[Tensor]:
        if self._plan.padding is None:
            return features
        inputs = self._spare.tensors()
        return [self._plan.padding.removed(layer, inputs) for layer in features]


class _EnoughRead(BaseException):
    """Ends a pass early. A model's ``except Exception`` does not catch it."""


class _Reader:
    """Reads φ in one pass. Of a module that is called twice, the last call counts."""

    def __init__(self, plan: Plan, stop_after: int | None = None) -> None:
        self._plan, self._stop_after = plan, stop_after
        self._pass = repeat_state.current
        self._features: list[Tensor | None] = [None] * len(plan.taps)
        self.reads = 0

    def attach(self, call: Call, hooks: ExitStack) -> Call:
        for index, tap in enumerate(self._plan.taps):
            read = partial(self._read_input if tap.reads_input else self._read_output, index)
            if tap.module is self._plan.encoder.module:
                call = replace(call, function=partial(read, call.function))
            else:
                for module in (tap.module, *tap.alternatives):
                    hooks.enter_context(Patch(module, "forward", read))
        return call

    def features(self) -> list[Tensor]:
        """Handed over, so that the reader does not keep their graph alive."""
        features, self._features = self._features, []
        for tap, layer in zip(self._plan.taps, features, strict=True):
            if layer is None:
                raise PMHError(
                    f"layers: {tap.name!r} did not run in this call of the encoder, though it did in the first. "
                    "Name layers that every call runs."
                )
        return [layer for layer in features if layer is not None]

    def _read_input(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._keep(index, (args, kwargs))
        return forward(*args, **kwargs)

    def _read_output(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        self._keep(index, output)
        return output

    def _keep(self, index: int, value: Any) -> None:
        if repeat_state.current is not self._pass:
            return
        # A copy, as an in-place ReLU may follow. Cutting rows here would save a tensor for the backward pass, which
        # the recomputation of a checkpointed block would then miss.
        self._features[index] = first_features(value, self._plan.taps[index])[1].clone()
        self.reads += 1
        if self.reads == self._stop_after:
            raise _EnoughRead
