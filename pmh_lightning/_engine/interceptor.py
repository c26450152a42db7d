"""Catches the calls that a step makes to its encoder, and tells the step's own calls from other callbacks' repeats."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pmh_lightning._batches.nested import tensors_in
from pmh_lightning._compat import is_forbidden_graph_break
from pmh_lightning._engine.call import Call, parameter_names
from pmh_lightning._engine.current_pass import OwnPass, running
from pmh_lightning._engine.discovery.names import Names, Selection
from pmh_lightning._engine.discovery.planner import Approve, KnownStep, make_plan
from pmh_lightning._engine.discovery.usage import Outputs
from pmh_lightning._engine.edits import Edit, edited
from pmh_lightning._engine.patching import Patch
from pmh_lightning._engine.plan import Encoder, Plan
from pmh_lightning.errors import PMHError

#: Yields the call to run in place of the user's, and goes on when that has returned.
Handler = Callable[[Plan, Call], AbstractContextManager[Call]]


class NoGradientPath(PMHError):
    """Nothing that learns comes before the features. That may change, as when a backbone is unfrozen."""


@dataclass
class _Step:
    """What the interceptor keeps for one step."""

    handler: Handler | None
    own_pass: OwnPass | None
    first_call_only: bool
    #: Those of the latest call. They act again when another callback repeats that call.
    edits: tuple[Edit, ...]
    is_in_encoder: bool = False


class Interceptor:
    """Finds the encoder at its first call: the outermost module that has parameters, unless the user named one.

    Args:
        model: The module that ``names`` are of.
        names: The encoder, layers and inject, as the user gave them.
        approve: Is shown the plan once, and may refuse it.
        places: The further sites that edits will name, with None for the default site.
        needs_gradient: Whether calls that nothing can be learned from, such as a teacher's, are left alone.
        within: The name of a submodule whose parents are not to be taken for the encoder.
    """

    def __init__(
        self,
        model: nn.Module,
        names: Names,
        approve: Approve,
        *,
        places: Iterable[str | None] = (None,),
        needs_gradient: bool,
        within: str | None = None,
    ) -> None:
        self.plan: Plan | None = None
        self._selection = Selection(model, names, list(places), within)
        self._approve, self._needs_gradient = approve, needs_gradient
        self._known = KnownStep()
        self._passed_over: tuple[Encoder, torch.Size] | None = None
        self._may_wait = False

    def intercepting(
        self, handler: Handler | None, *, first_call_only: bool = False, may_wait: bool = False, repeats: bool = True
    ) -> AbstractContextManager[None]:
        """Inside the block, ``handler`` gets each call of the encoder that the step itself makes.

        With ``may_wait``, a frozen encoder is no error, since it may be unfrozen before it is needed. Without
        ``repeats``, the handler promises to run no second pass, and so a compiled model always stays compiled.
        """
        return self._patched(_Step(handler, running.now, first_call_only, ()), may_wait, repeats)

    def editing(self, edits: Iterable[Edit], *, first_call_only: bool = False) -> AbstractContextManager[None]:
        """Inside the block, ``edits`` act on each call of the encoder."""
        edits = tuple(edits)
        return self._patched(_Step(applying(edits), running.now, first_call_only, edits), may_wait=False)

    @contextmanager
    def watching(self, batch: Any) -> Iterator[Callable[[Tensor | None], None]]:
        """Watch a step that is off the record, before the plan is made. Yields a function to show its loss to.

        The plan then follows what the loss is computed from, and not everything that the encoder returns.
        """
        outputs = Outputs()

        def show(loss: Tensor | None) -> None:
            if loss is not None and outputs.encoder is not None:
                self._known.usages[outputs.encoder] = outputs.usage(loss, self._selection.model)

        self._known.batch = batch
        with ExitStack() as hooks:
            for encoder in self._selection.candidates:
                hooks.enter_context(Patch(encoder.module, encoder.method, partial(outputs.watch, encoder)))
            yield show

    def require_found(self, step: str) -> None:
        """Call this after a step that should have run the encoder."""
        if self.plan is not None or (self._passed_over is not None and self._may_wait):
            return
        if self._passed_over is not None:
            raise _frozen(self._passed_over[0])
        if self._selection.encoder_is_named:
            raise PMHError(
                f"`encoder`: `{step}` does not call {self._selection.candidates[0]} with a tensor. Pass the submodule "
                "or method that it does call, or leave `encoder` out."
            )
        held = "all of `layers` and `inject`" if self._selection.layers or self._selection.inject else "parameters"
        raise PMHError(
            f"`{step}` passes tensors to no submodule that holds {held}, so there is no encoder to run a second time. "
            "Pass a method that runs them as `encoder`, or call them from one module's `forward`."
        )

    @contextmanager
    def _patched(self, step: _Step, may_wait: bool, repeats: bool = True) -> Iterator[None]:
        self._may_wait = may_wait
        with ExitStack() as hooks:
            if self.plan is None:
                # Read before the step begins, as it may toggle optimisers.
                self._known.trainable = {p for p in self._selection.model.parameters() if p.requires_grad}
                self._passed_over = None
            if self.plan is None or (self.plan.is_random and repeats):
                # Compiled code draws other dropout masks than the uncompiled second pass would.
                hooks.enter_context(torch.compiler.set_stance("force_eager"))
            for encoder in self._selection.candidates if self.plan is None else [self.plan.encoder]:
                hooks.enter_context(Patch(encoder.module, encoder.method, partial(self._intercept, encoder, step)))
            try:
                yield
            except RuntimeError as error:
                if not (is_forbidden_graph_break(error) and "Interceptor._intercept" in str(error)):
                    raise
                raise PMHError(
                    "The step is compiled with `fullgraph=True`, but the encoder's call must break the graph. Leave "
                    "`fullgraph` out, or compile the encoder alone with it."
                ) from error

    # Dynamo skips this frame and compiles `_run`, so the user's pass stays compiled and our own work is not traced.
    @torch.compiler.disable(recursive=False)
    def _intercept(
        self, encoder: Encoder, step: _Step, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        handling = self._begin(encoder, step, method, args, kwargs)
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
        self, encoder: Encoder, step: _Step, method: Callable[..., Any], args: Any, kwargs: Any
    ) -> tuple[ExitStack, Call] | None:
        if step.is_in_encoder or (self.plan is not None and encoder is not self.plan.encoder):
            return None
        is_repeated = running.now is not step.own_pass
        first_input = next((tensor for _, tensor in tensors_in((args, kwargs))), None)
        if first_input is None or (is_repeated and self.plan is None):
            return None
        with ExitStack() as stack:
            step.is_in_encoder = True
            stack.callback(setattr, step, "is_in_encoder", False)
            call = Call(method, parameter_names(method) if self.plan is None else self.plan.parameters, args, kwargs)
            if is_repeated:
                assert self.plan is not None
                call = stack.enter_context(edited(self.plan.sites, call, step.edits, is_repeated=True))
            elif self._is_wanted(encoder, first_input):
                self.plan = self.plan or make_plan(self._selection, encoder, call, self._known, self._approve)
                self._known.batch = None
                if step.handler is not None:
                    call = stack.enter_context(step.handler(self.plan, call))
                step.edits, step.handler = call.edits, None if step.first_call_only else step.handler
            return stack.pop_all(), call

    def _is_wanted(self, encoder: Encoder, first_input: Tensor) -> bool:
        if self._needs_gradient and not encoder.can_learn(first_input):
            self._passed_over = self._passed_over or (encoder, first_input.shape[1:])
            return False
        if self.plan is not None or self._passed_over is None:
            return True
        if _is_student(encoder, first_input.shape[1:], *self._passed_over):
            return True
        if not self._may_wait:  # this is the head that a frozen encoder feeds
            raise _frozen(self._passed_over[0])
        return False


def applying(edits: Sequence[Edit]) -> Handler:
    """A handler that edits the call, and does nothing else."""
    return lambda plan, call: edited(plan.sites, call, edits)


def _is_student(encoder: Encoder, shape: torch.Size, teacher: Encoder, teachers_shape: torch.Size) -> bool:
    """Whether this is a teacher's student: it takes the same kind of input, or is the teacher or built like it."""
    are_alike_images = len(shape) == len(teachers_shape) > 2 and shape[0] == teachers_shape[0] <= 4
    own, teachers = ([p.shape for p in each.module.parameters()] for each in (encoder, teacher))
    return shape == teachers_shape or are_alike_images or own == teachers


def _run(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


@torch.compiler.disable
def _end(stack: ExitStack, error: BaseException | None) -> None:
    if error is None:
        stack.close()
    else:
        stack.__exit__(type(error), error, error.__traceback__)


def _frozen(encoder: Encoder) -> PMHError:
    return NoGradientPath(
        f"The penalty has no gradient path: the encoder, {encoder}, is frozen or runs under `torch.no_grad`. Unfreeze "
        "some of it. Or run it and the head in one module's `forward`, and pass the head as `layers`. Or, to perturb "
        "its features instead, pass the head as `encoder`. If it is unfrozen later, set `warmup` to last until then."
    )
