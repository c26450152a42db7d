"""One training step with perturbed rows and the penalty."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Generator, Tensor

from pmh_lightning._batches.nested import shallow_copy
from pmh_lightning._core.randomness import RandomState, generator_for
from pmh_lightning.callbacks import tangents
from pmh_lightning.callbacks.call import Call
from pmh_lightning.callbacks.injection import Change, changes, injected, perturbing
from pmh_lightning.callbacks.passes import Passes
from pmh_lightning.callbacks.patching import Patch
from pmh_lightning.callbacks.plan import Plan
from pmh_lightning.callbacks.refusals import no_gradient_path
from pmh_lightning.callbacks.repeats import repeat_state
from pmh_lightning.callbacks.sandbox import sandboxed
from pmh_lightning.callbacks.schedule import Moment
from pmh_lightning.callbacks.settings import Settings
from pmh_lightning.callbacks.watcher import EncoderWatcher
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.penalty import capped


@dataclass
class Outcome:
    """What a step did, for logs and health checks."""

    #: Whether the step was due to be perturbed, and whether the optimiser then got what the arm promises.
    was_due: bool = False
    took_effect: bool = False
    penalty: Tensor | None = None
    share: Tensor | None = None
    clean_features: Tensor | None = None


@dataclass(frozen=True)
class _Term:
    """The penalty of one call of the encoder. ``scale`` makes up for the steps that have none."""

    penalty: Tensor
    scale: float
    nodes: frozenset[Any]


class _Perturbation:
    """Adds δ to some rows of the user's pass, and the same δ wherever another callback repeats that pass."""

    def __init__(self, nuisance: Nuisance, generator: Generator, rows: Tensor | None) -> None:
        self._nuisance, self._generator, self._rows = nuisance, generator, rows
        self._drawn: tuple[Tensor, int] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        repeat = repeat_state.current
        if repeat is None:
            chosen = x.detach() if self._rows is None else x.detach()[self._rows]
            self._drawn = self._nuisance.sample(chosen, self._generator), len(x)
        if self._drawn is None:
            return x
        delta, count = self._drawn
        if repeat is None or repeat.rows is None:
            return x + delta if self._rows is None else x.index_add(0, self._rows, delta)
        if self._rows is not None:
            delta = delta.new_zeros(count, *delta.shape[1:]).index_copy(0, self._rows, delta)
        return x + delta[repeat.rows]


class PerturbedStep:
    """Runs ``training_step`` once. The same ``seed`` gives the same rows and δ, as L-BFGS's closure needs."""

    def __init__(
        self,
        module: LightningModule,
        watcher: EncoderWatcher,
        settings: Settings,
        nuisance: Nuisance,
        *,
        weight: float,
        moment: Moment,
        seed: int,
        unlabelled_penalty: Tensor | None,
    ) -> None:
        self._module, self._watcher, self._settings, self._nuisance = module, watcher, settings, nuisance
        self._weight, self._moment, self._unlabelled_penalty = weight, moment, unlabelled_penalty
        self._generator = generator_for(module.device, seed)
        self._terms: list[_Term] = []
        self._last_perturbation: list[Change] | None = None
        self._awaiting_second_step: list[tuple[Passes, list[Tensor], float]] = []
        self.outcome = Outcome()

    def run(self, training_step: Callable[..., Any], *args: Any) -> Any:
        if self._settings.task_mix:
            with torch.compiler.set_stance("force_eager"):
                return self._run_twice(training_step, args)
        with ExitStack() as hooks:
            hooks.enter_context(self._watcher.watching(self._handle))
            if not self._module.automatic_optimization:
                hooks.enter_context(Patch(self._module, "manual_backward", self._manual_backward))
            output = training_step(*args)
        if not self._module.automatic_optimization or (loss := loss_of(output)) is None:
            return output
        return with_loss(output, self._penalised(loss, self._terms))

    @contextmanager
    def _handle(self, plan: Plan, call: Call) -> Iterator[Call]:
        settings = self._settings
        if repeat_state.current is not None:
            with injected(plan, call, self._last_perturbation) as hooked:
                yield hooked
            return
        self._last_perturbation = None
        choice = self._choose_rows(plan, call)
        if choice is None:
            yield call
            return
        rows, scale = choice
        self.outcome.was_due = True
        if settings.perturbs_users_pass:
            self._last_perturbation = changes(self._nuisance, lambda part: _Perturbation(part, self._generator, rows))
            if not settings.penalises:
                self.outcome.took_effect = True
                with injected(plan, call, self._last_perturbation) as hooked:
                    yield hooked
                return

        passes = Passes(plan, call, rows, differentiable=settings.second_pass_has_gradient)
        with passes.first(self._last_perturbation) as hooked:
            yield hooked
        if not plan.is_random and passes.drew_random_numbers:
            # Dropout was switched on after the first batch, and this call's masks cannot be drawn again.
            plan.is_random, self.outcome.was_due = True, False
            plan.take_whole_batches("it draws random numbers, as dropout does")
        elif settings.takes_derivatives:
            self._add_derivative_term(plan, passes, scale)
        elif settings.task_mix:
            self._awaiting_second_step.append((passes, passes.first_features(), scale))
        elif settings.perturbs_users_pass:
            perturbed = passes.first_features()
            self._add_term(plan, passes.repeat(is_last=True), perturbed, scale, in_users_pass=perturbed)
        else:
            clean = passes.first_features()
            perturbed = passes.repeat(perturbing(self._nuisance, self._generator), is_last=True)
            self._add_term(plan, clean, perturbed, scale, in_users_pass=clean)

    def _choose_rows(self, plan: Plan, call: Call) -> tuple[Tensor | None, float] | None:
        """The rows (None for all) and the penalty's scale; or None, if this batch has no perturbed row."""
        first = call.tensors()[plan.row_inputs[0]] if plan.row_inputs else None
        count = 1 if first is None else len(first)
        expected = self._settings.fraction * count
        chosen = self._moment.rounded(expected)
        if chosen == 0:
            return None
        rows = None
        if first is not None and chosen < count:
            rows = torch.randperm(count, generator=self._generator, device=self._generator.device)[:chosen]
        return rows, 1 / min(expected, 1)

    def _add_derivative_term(self, plan: Plan, passes: Passes, scale: float) -> None:
        features = passes.first_features()
        _require_gradient(plan, features)
        penalty = tangents.derivative_penalty(passes, self._nuisance, self._generator, self._settings)
        self._keep(penalty, scale, features, features[-1])

    def _add_term(
        self, plan: Plan, clean: list[Tensor], perturbed: list[Tensor], scale: float, in_users_pass: list[Tensor]
    ) -> None:
        _require_gradient(plan, perturbed)
        self._keep(self._settings.drift(clean, perturbed), scale, in_users_pass, clean[-1])

    def _keep(self, penalty: Tensor, scale: float, in_users_pass: list[Tensor], features: Tensor) -> None:
        nodes = frozenset() if self._module.automatic_optimization else frozenset(_graph(in_users_pass))
        self._terms.append(_Term(penalty, scale, nodes))
        self.outcome.clean_features = features.detach()

    def _penalised(self, loss: Tensor, terms: list[_Term]) -> Tensor:
        if not terms:
            return loss
        penalty = terms[0].penalty if len(terms) == 1 else torch.stack([term.penalty for term in terms]).mean()
        if self._unlabelled_penalty is not None:
            penalty = (penalty + self._unlabelled_penalty) / 2
        # Another PMH callback may have added to the loss already.
        task_loss = getattr(loss, "pmh_task_loss", loss.detach()).reshape(())
        addition = self._weight * penalty
        if self._settings.cap is not None:
            addition = capped(addition, task_loss, self._settings.cap)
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
        spare_args, random_state = shallow_copy(args), RandomState(self._module.device)
        with self._watcher.watching(self._handle):
            output = training_step(*args)
        if (loss := loss_of(output)) is None or not self._awaiting_second_step:
            return output
        with sandboxed(self._module, self._module.device), self._watcher.watching(self._handle_again):
            random_state.restore()
            perturbed_loss = loss_of(training_step(*spare_args))
        if perturbed_loss is not None:
            loss = torch.lerp(loss, perturbed_loss, self._settings.task_mix)
            self.outcome.took_effect = True
        return with_loss(output, self._penalised(loss, self._terms))

    @contextmanager
    def _handle_again(self, plan: Plan, call: Call) -> Iterator[Call]:
        passes, clean, scale = self._awaiting_second_step.pop(0)
        with passes.again(call, perturbing(self._nuisance, self._generator)) as (hooked, read):
            yield hooked
        if self._settings.penalises:
            self._add_term(plan, clean, read(), scale, in_users_pass=clean)


def loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) else None


def _require_gradient(plan: Plan, features: list[Tensor]) -> None:
    for tap, layer in zip(plan.taps, features, strict=True):
        if not layer.requires_grad:
            raise no_gradient_path(str(tap))


def with_loss(output: Any, loss: Tensor) -> Any:
    return {**output, "loss": loss} if isinstance(output, Mapping) else loss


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
