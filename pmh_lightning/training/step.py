"""One training step with perturbed samples and the penalty."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._batches.nested import shallow_copy
from pmh_lightning._engine import Call, Interceptor, Loop, Passes, Plan, edited, loss_of, sandboxed, with_loss
from pmh_lightning._probing.perturbation import perturbing
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.penalty import capped
from pmh_lightning.randomness import RandomState, generator_for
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
    clean_features: Tensor | None = None
    #: Under a hard cap, whether the penalty kept its gradient.
    is_under_cap: Tensor | None = None


@dataclass(frozen=True)
class _Term:
    """The penalty of one call of the encoder. ``scale`` makes up for the steps that have none."""

    penalty: Tensor
    scale: float
    nodes: frozenset[Any]


class PerturbedStep:
    """Runs ``training_step`` once. The same ``seed`` gives the same samples and δ, as L-BFGS's closure needs."""

    def __init__(
        self,
        loop: Loop,
        interceptor: Interceptor,
        settings: StepSettings,
        nuisance: Nuisance,
        *,
        weight: float,
        progress: Progress,
        seed: int,
        unlabelled_penalty: Tensor | None = None,
    ) -> None:
        self._loop, self._interceptor, self._settings, self._nuisance = loop, interceptor, settings, nuisance
        self._weight, self._progress, self._unlabelled_penalty = weight, progress, unlabelled_penalty
        self._generator = generator_for(loop.device, seed)
        self._terms: list[_Term] = []
        self._awaiting_second_step: list[tuple[Passes, list[Tensor], float]] = []
        self.outcome = Outcome()

    def run(self, training_step: Callable[..., Any], *args: Any) -> Any:
        if self._settings.task_mix:
            with torch.compiler.set_stance("force_eager"):
                return self._run_twice(training_step, args)
        with self._interceptor.intercepting(self._handle), self._loop.catching_backward(self._manual_backward):
            output = training_step(*args)
        if not self._loop.returns_loss or (loss := loss_of(output)) is None:
            return output
        return with_loss(output, self._penalised(loss, self._terms))

    @contextmanager
    def _handle(self, plan: Plan, call: Call) -> Iterator[Call]:
        """The user's call of the encoder runs at the ``yield``."""
        settings = self._settings
        if (choice := self._choose_rows(plan, call)) is None:
            yield call
            return
        rows, scale = choice
        self.outcome.was_due = True
        edits = perturbing(self._nuisance, self._generator, rows) if settings.perturbs_users_pass else []
        if settings.perturbs_users_pass and not settings.penalises:
            self.outcome.took_effect = True
            with edited(plan.sites, call, edits) as hooked:
                yield hooked
            return

        passes = Passes(plan, call, rows, differentiable=settings.second_pass_has_gradient)
        with passes.first(edits) as hooked:
            yield hooked
        if (revised := passes.revised_plan()) is not None:
            self._interceptor.plan, self.outcome.was_due = revised, False
        elif settings.task_mix:
            self._awaiting_second_step.append((passes, passes.first_features(), scale))
        elif passes.taps:
            self._keep(scheme_of(settings)(passes, self._nuisance, self._generator, settings), scale)
        else:  # the encoder dropped every layer that is read
            self.outcome.was_due = False

    def _choose_rows(self, plan: Plan, call: Call) -> tuple[Tensor | None, float] | None:
        """The samples (None for all) and the penalty's scale; or None, if this batch has no perturbed sample."""
        first = call.tensors()[plan.row_inputs[0]] if plan.row_inputs else None
        count = 1 if first is None else len(first)
        expected = self._settings.fraction * count
        chosen = self._progress.rounded(expected)
        if chosen == 0:
            return None
        rows = None
        if first is not None and chosen < count:
            rows = torch.randperm(count, generator=self._generator, device=self._generator.device)[:chosen]
        return rows, 1 / min(expected, 1)

    def _keep(self, penalty: CallPenalty, scale: float) -> None:
        nodes = frozenset() if self._loop.returns_loss else frozenset(_graph(penalty.users_features))
        self._terms.append(_Term(penalty.value, scale, nodes))
        self.outcome.clean_features = penalty.clean_features.detach()

    def _penalised(self, loss: Tensor, terms: list[_Term]) -> Tensor:
        if not terms:
            return loss
        penalty = terms[0].penalty if len(terms) == 1 else torch.stack([term.penalty for term in terms]).mean()
        if self._unlabelled_penalty is not None:
            penalty = (penalty + self._unlabelled_penalty) / 2
        # Another PMH callback may have added to the loss already.
        task_loss = getattr(loss, "pmh_task_loss", loss.detach()).reshape(())
        addition = self._weight * penalty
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
        if (loss := loss_of(output)) is None or not self._awaiting_second_step:
            return output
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
        if self._settings.penalises and clean:
            penalty = self._settings.drift(clean, with_gradient(passes, read()), passes)
            self._keep(CallPenalty(penalty, clean, clean[-1]), scale)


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
