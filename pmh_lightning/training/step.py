"""One training step with perturbed samples and the penalty."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._batches.nested import shallow_copy
from pmh_lightning._engine import Call, Edit, Interceptor, Loop, Passes, Plan, edited, loss_of, sandboxed, with_loss
from pmh_lightning._probing.perturbation import perturbing
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.penalty import capped
from pmh_lightning.randomness import RandomState, generator_for
from pmh_lightning.training.balance import GradientReading, balanced
from pmh_lightning.training.schedule import Progress
from pmh_lightning.training.schemes import CallPenalty, scheme_of, with_gradient
from pmh_lightning.training.settings import StepSettings


@dataclass
class Outcome:
    """What a step did, for logs and health checks."""

    #: Whether the step was due to be perturbed, and whether the optimiser then got what the arm promises.
    was_due: bool = False
    took_effect: bool = False
    penalty: Tensor | None = None
    share: Tensor | None = None
    #: That of the weight that sets itself.
    weight: Tensor | None = None
    clean_features: Tensor | None = None
    #: Under a hard cap, whether the penalty kept its gradient.
    is_under_cap: Tensor | None = None


@dataclass(frozen=True)
class _Choice:
    """The ``rows`` of ``count`` that are perturbed (None for all), and the penalty's scale (None for no penalty)."""

    rows: Tensor | None
    count: int
    scale: float | None


@dataclass(frozen=True)
class _Term:
    """The penalty of one call of the encoder. ``scale`` makes up for the steps that have none."""

    penalty: Tensor
    scale: float
    nodes: frozenset[Any]


@dataclass(frozen=True)
class Weighting:
    """How the penalty is weighted in one step."""

    #: The fixed weight or, beside a ``sensitivity``, the share of the weight that sets itself. The ramp is in it.
    factor: float
    sensitivity: Tensor | None = None
    #: If there is one, the step reads the sensitivity, which the penalty's own gradient must stay out of.
    reading: GradientReading | None = None
    #: Whether the step may run a second pass.
    has_penalty: bool = True


class PerturbedStep:
    """Runs ``training_step`` once. The same ``seed`` gives the same samples and δ, as L-BFGS's closure needs."""

    def __init__(
        self,
        loop: Loop,
        interceptor: Interceptor,
        settings: StepSettings,
        nuisance: Nuisance,
        *,
        weighting: Weighting,
        progress: Progress,
        seed: int,
        unlabelled_penalty: Tensor | None = None,
    ) -> None:
        self._loop, self._interceptor, self._settings, self._nuisance = loop, interceptor, settings, nuisance
        self._weighting, self._progress, self._unlabelled_penalty = weighting, progress, unlabelled_penalty
        self._generator = generator_for(loop.device, seed)
        self._terms: list[_Term] = []
        self._awaiting_second_step: list[tuple[Passes, list[Tensor], float]] = []
        self.outcome = Outcome()

    def run(self, training_step: Callable[..., Any], *args: Any) -> Any:
        reading = self._weighting.reading
        with ExitStack() as hooks:
            # Inside a compiled graph, the features have no gradient of their own to read.
            if self._settings.task_mix or reading is not None:
                hooks.enter_context(torch.compiler.set_stance("force_eager"))
            if self._settings.task_mix:
                return self._run_twice(training_step, args)
            plan = self._interceptor.plan
            repeats = plan is None or not self._is_staggered(plan) or self._is_turn
            hooks.enter_context(self._interceptor.intercepting(self._handle, repeats=repeats))
            hooks.enter_context(self._loop.catching_backward(self._manual_backward))
            output = training_step(*args)
        loss = loss_of(output)
        if not self._loop.returns_loss or loss is None:
            return output
        return with_loss(output, self._penalised(loss, self._terms))

    @contextmanager
    def _handle(self, plan: Plan, call: Call) -> Iterator[Call]:
        """The user's call of the encoder runs at the ``yield``."""
        settings, choice = self._settings, self._choose_rows(plan, call)
        edits = []
        if choice is not None and settings.perturbs_users_pass:
            edits = perturbing(self._nuisance, self._generator, choice.rows)
        has_second_pass = settings.task_mix or (settings.penalises and self._weighting.has_penalty)
        if choice is None or choice.scale is None or not has_second_pass:
            if edits:
                self.outcome.was_due = self.outcome.took_effect = True
            with self._alone(plan, call, edits) as hooked:
                yield hooked
            return

        self.outcome.was_due = True
        rows = choice.rows if can_be_cut(plan, call, choice.count) else None
        passes = Passes(plan, call, rows, differentiable=settings.second_pass_has_gradient)
        with passes.first(edits, self._watch) as hooked:
            yield hooked
        revised = passes.revised_plan()
        if revised is not None:
            self._interceptor.plan, self.outcome.was_due = revised, False
            self.outcome.took_effect |= bool(edits)
        elif settings.task_mix:
            self._awaiting_second_step.append((passes, passes.first_features(), choice.scale))
        elif passes.taps:
            penalty = scheme_of(settings)(passes, self._nuisance, self._generator, settings)
            if rows is None and choice.rows is not None and not settings.second_pass_has_gradient:
                # The second pass took every sample, and those without a δ have not moved.
                penalty = penalty._replace(value=penalty.value * (choice.count / len(choice.rows)))
            self._keep(penalty, choice.scale)
        else:  # the encoder dropped every layer that is read
            self.outcome.was_due = False

    def _alone(self, plan: Plan, call: Call, edits: list[Edit]) -> AbstractContextManager[Call]:
        """The user's call, with no second pass to follow."""
        return edited(plan.sites, call, edits) if self._watch is None else Passes(plan, call).first(edits, self._watch)

    @property
    def _watch(self) -> Callable[[Tensor], None] | None:
        return None if self._weighting.reading is None else self._weighting.reading.watch_features

    @property
    def _is_turn(self) -> bool:
        """Whether this is one of the ``fraction`` of all batches that have the penalty, if not all of them do."""
        return self._progress.rounded(self._settings.fraction) > 0

    def _is_staggered(self, plan: Plan) -> bool:
        return self._settings.unit == "staggered" and plan.sample_input is not None

    def _choose_rows(self, plan: Plan, call: Call) -> _Choice | None:
        """None, if this batch has no perturbed sample."""
        is_staggered, fraction = self._is_staggered(plan), self._settings.fraction
        path = plan.sample_input if is_staggered or plan.row_inputs else None
        samples = None if path is None else call.tensors().get(path)
        count = 1 if samples is None else len(samples)
        expected = fraction * count
        chosen = self._progress.rounded(expected)
        if chosen == 0:
            return None
        rows = None
        if chosen < count:
            rows = torch.randperm(count, generator=self._generator, device=self._generator.device)[:chosen]
        if is_staggered and expected >= 1:
            return _Choice(rows, count, 1 / fraction if self._is_turn else None)
        return _Choice(rows, count, 1 / min(expected, 1))

    def _keep(self, penalty: CallPenalty, scale: float) -> None:
        nodes = frozenset() if self._loop.returns_loss else frozenset(_graph(penalty.users_features))
        self._terms.append(_Term(penalty.value, scale, nodes))
        self.outcome.clean_features = penalty.clean_features.detach()

    def _penalised(self, loss: Tensor, terms: list[_Term]) -> Tensor:
        weighting = self._weighting
        if weighting.reading is not None:
            weighting.reading.watch_loss(loss)
        if not terms:
            return loss
        penalty = terms[0].penalty if len(terms) == 1 else torch.stack([term.penalty for term in terms]).mean()
        if self._unlabelled_penalty is not None:
            penalty = (penalty + self._unlabelled_penalty) / 2
        # Another PMH callback may have added to the loss already.
        task_loss = getattr(loss, "pmh_task_loss", loss.detach()).reshape(())
        if weighting.sensitivity is None:
            addition = weighting.factor * penalty
        else:
            addition, self.outcome.weight = balanced(penalty, weighting.factor * weighting.sensitivity)
        if (cap := self._settings.cap) is not None and self._settings.hard_cap:
            self.outcome.is_under_cap = addition.detach() <= cap * task_loss.abs()
            addition = torch.where(self.outcome.is_under_cap, addition, cap * task_loss.abs())
        elif cap is not None:
            addition = capped(addition, task_loss, cap)
        self.outcome.took_effect = True
        self.outcome.penalty, self.outcome.share = penalty.detach(), addition.detach() / task_loss.abs()
        total = loss + terms[0].scale * addition
        total.pmh_task_loss = task_loss  # type: ignore[attr-defined]
        return total

    def _manual_backward(self, backward: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """A call's penalty joins the first loss that was computed from that call, so it reaches the right optimiser."""
        reached = set(_graph([loss])) if self._terms else set()
        due = [term for term in self._terms if not term.nodes.isdisjoint(reached)]
        self._terms = [term for term in self._terms if term.nodes.isdisjoint(reached)]
        backward(self._penalised(loss, due), *args, **kwargs)

    def _run_twice(self, training_step: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """``task_mix`` needs the task loss on perturbed inputs, which only the user's step can compute."""
        spare_args, random_state = shallow_copy(args), RandomState(self._loop.device)
        with self._interceptor.intercepting(self._handle):
            output = training_step(*args)
        loss = loss_of(output)
        if loss is None:
            return output
        if not self._awaiting_second_step:
            return with_loss(output, self._penalised(loss, []))
        with sandboxed(self._loop.module, self._loop.device), self._interceptor.intercepting(self._handle_again):
            random_state.restore()
            perturbed_loss = loss_of(training_step(*spare_args))
        if perturbed_loss is not None:
            loss = torch.lerp(loss, perturbed_loss, self._settings.task_mix)
            self.outcome.took_effect = True
        return with_loss(output, self._penalised(loss, self._terms))

    @contextmanager
    def _handle_again(self, plan: Plan, call: Call) -> Iterator[Call]:
        passes, clean, scale = self._awaiting_second_step.pop(0)
        with passes.in_second_step(call, perturbing(self._nuisance, self._generator)) as (hooked, read):
            yield hooked
        if self._settings.penalises and self._weighting.has_penalty and clean:
            penalty = self._settings.drift(clean, with_gradient(passes, read()), passes)
            self._keep(CallPenalty(penalty, clean, clean[-1]), scale)


def can_be_cut(plan: Plan, call: Call, count: int) -> bool:
    """A later batch may bring an input that the first lacked, such as a mask, and which has not been tried in parts."""
    found = tuple(path for path, x in call.tensors().items() if x.shape[:1] == (count,))
    return bool(found) and found == plan.row_inputs


def _graph(tensors: list[Tensor]) -> set[Any]:
    """The operations that ``tensors`` were computed by. Parameters are left out, since all calls share them."""
    nodes: set[Any] = set()
    pending = [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes and node.next_functions:
            nodes.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return nodes
