"""Catches the calls that a step makes to its encoder."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from pmh_lightning._batches.nested import tensors_in
from pmh_lightning.callbacks.call import Call, parameter_names
from pmh_lightning.callbacks.patching import Patch
from pmh_lightning.callbacks.plan import Plan
from pmh_lightning.callbacks.probe import Approve, probe
from pmh_lightning.callbacks.repeats import repeat_state
from pmh_lightning.callbacks.selection import Encoder, Selection
from pmh_lightning.errors import PMHError

#: Yields the call to run in place of the user's, and goes on when that has returned.
Handler = Callable[[Plan, Call], AbstractContextManager[Call]]


class EncoderWatcher:
    """Finds the encoder at its first call, the outermost one that has parameters unless the user named it.

    With ``needs_gradient``, calls that nothing can be learned from, such as a teacher's, are left alone.
    """

    def __init__(self, selection: Selection, approve: Approve, *, needs_gradient: bool) -> None:
        self.plan: Plan | None = None
        self._selection, self._approve, self._needs_gradient = selection, approve, needs_gradient
        self._trainable: set[nn.Parameter] = set()
        self._passed_over: tuple[Encoder, torch.Size] | None = None
        self._in_encoder = self._may_wait = False

    @contextmanager
    def watching(self, handler: Handler, *, may_wait: bool = False) -> Iterator[None]:
        """If ``may_wait``, a frozen encoder is no error, since it may be unfrozen before it is needed."""
        self._may_wait, self._own_pass = may_wait, repeat_state.current
        with ExitStack() as hooks:
            if self.plan is None:
                # Read before the step begins, as it may toggle optimisers.
                self._trainable = {p for p in self._selection.model.parameters() if p.requires_grad}
                self._passed_over = None
            if self.plan is None or self.plan.is_random:
                # Compiled code draws other dropout masks than the uncompiled second pass would.
                hooks.enter_context(torch.compiler.set_stance("force_eager"))
            for encoder in self._selection.candidates if self.plan is None else [self.plan.encoder]:
                hooks.enter_context(Patch(encoder.module, encoder.method, partial(self._intercept, encoder, handler)))
            try:
                yield
            except torch._dynamo.exc.Unsupported as error:
                if "EncoderWatcher._intercept" not in str(error):
                    raise
                raise PMHError(
                    "The step is compiled with fullgraph=True, but the encoder's call must break the graph. "
                    "Leave fullgraph out, or compile the encoder alone with it."
                ) from error

    def require_found(self, step: str) -> None:
        """Call after a step that should have run the encoder."""
        if self.plan is not None or (self._passed_over is not None and self._may_wait):
            return
        if self._passed_over is not None:
            raise _frozen(self._passed_over[0])
        if self._selection.encoder_is_named:
            raise PMHError(
                f"encoder: {step} does not call {self._selection.candidates[0]} with a tensor. "
                "Name the submodule or method that it does call, or leave encoder out."
            )
        held = "all of layers and inject" if self._selection.layers or self._selection.inject else "parameters"
        raise PMHError(
            f"{step} passes tensors to no submodule that holds {held}, so there is no encoder to run a second time. "
            "Name a method that runs them as encoder, or call them from one module's forward."
        )

    # Dynamo skips this frame and compiles `_run`, so the user's pass stays compiled and our own work is not traced.
    @torch.compiler.disable(recursive=False)
    def _intercept(
        self, encoder: Encoder, handler: Handler, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        handling = self._begin(encoder, handler, method, args, kwargs)
        if handling is None:
            return _run(method, args, kwargs)
        stack, call = handling
        try:
            output = _run(call.function, call.args, call.kwargs)
        except BaseException as error:
            _end(stack, error)
            raise
        _end(stack, None)
        return output

    @torch.compiler.disable
    def _begin(
        self, encoder: Encoder, handler: Handler, method: Callable[..., Any], args: Any, kwargs: Any
    ) -> tuple[ExitStack, Call] | None:
        if self._in_encoder or (self.plan is not None and encoder is not self.plan.encoder):
            return None
        is_repeat = repeat_state.current is not self._own_pass
        first_input = next((tensor for _, tensor in tensors_in((args, kwargs))), None)
        if first_input is None or (is_repeat and self.plan is None):
            return None
        with ExitStack() as stack:
            self._in_encoder = True
            stack.callback(setattr, self, "_in_encoder", False)
            parameters = parameter_names(method) if self.plan is None else self.plan.parameters
            call = Call(method, parameters, args, kwargs)
            if self._needs_gradient and not is_repeat and not self._can_learn(encoder, first_input):
                self._passed_over = self._passed_over or (encoder, first_input.shape[1:])
                return stack.pop_all(), call
            if self.plan is None:
                if self._passed_over is not None and self._passed_over[1] != first_input.shape[1:]:
                    # This is the head that a frozen encoder feeds, not a student beside its teacher.
                    if not self._may_wait:
                        raise _frozen(self._passed_over[0])
                    return stack.pop_all(), call
                self.plan = probe(self._selection, encoder, call, self._trainable, self._approve)
            call = stack.enter_context(handler(self.plan, call))
            return stack.pop_all(), call

    def _can_learn(self, encoder: Encoder, first_input: torch.Tensor) -> bool:
        return torch.is_grad_enabled() and (
            first_input.requires_grad or any(p.requires_grad for p in encoder.module.parameters())
        )


def first_call_only(handler: Handler) -> Handler:
    """For one step. Other callbacks' repeats of that call are handled too, and later calls run as they are."""
    own_pass, calls = repeat_state.current, 0

    def handle(plan: Plan, call: Call) -> AbstractContextManager[Call]:
        nonlocal calls
        calls += repeat_state.current is own_pass
        return handler(plan, call) if calls <= 1 else nullcontext(call)

    return handle


def _run(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


@torch.compiler.disable
def _end(stack: ExitStack, error: BaseException | None) -> None:
    if error is None:
        stack.close()
    else:
        stack.__exit__(type(error), error, error.__traceback__)


def _frozen(encoder: Encoder) -> PMHError:
    return PMHError(
        f"The penalty has no gradient path: the encoder, {encoder}, is frozen or runs under no_grad. Unfreeze some of "
        "it; or run it and the head in one module's forward, and name the head as layers; or, to perturb its "
        "features instead, name the head as encoder. If it is unfrozen later, set warmup to last until then."
    )
