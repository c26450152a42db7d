"""One training step that compares the encoder's features on two real views of a batch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor

from pmh_lightning._batches.pooling import one_vector_a_row
from pmh_lightning._engine import Call, DryRun, Passes, Plan, StopPass
from pmh_lightning._probing.perturbation import perturbing
from pmh_lightning._probing.views import ViewBatches
from pmh_lightning.errors import PMHError
from pmh_lightning.training.schemes import CallPenalty, with_gradient
from pmh_lightning.training.step import PerturbedStep


class ViewStep(PerturbedStep):
    """The step takes the view that its scheme shows the task loss, and the second pass takes the other one.

    Pairs without labels cannot go through the task loss. Both of their views then run beside the step, whose own batch
    is perturbed by the Gaussian that was fitted to them, as under ``augment``.
    """

    def __init__(self, views: ViewBatches, dry_run: DryRun, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._views, self._dry_run = views, dry_run
        self._is_first_call = True
        self._other: Call | None = None

    def run(self, training_step: Callable[..., Any], *args: Any) -> Any:
        settings, dry_run = self._settings, self._dry_run
        if not self._is_turn:  # it is here to be read
            return super().run(training_step, *args)
        first, second = self._views.draw(dry_run, self._generator.initial_seed())
        seen, other = (second, first) if settings.perturbs_users_pass else (first, second)
        self._other = dry_run.encoder_call(other) if settings.penalises and self._weighting.has_penalty else None
        if self._views.have_labels:
            return super().run(training_step, seen, *args[1:])
        if self._other is not None:
            dry_run.run(seen, self._beside_the_step)
        return super().run(training_step, *args)

    @contextmanager
    def _handle(self, plan: Plan, call: Call) -> Iterator[Call]:
        is_first_call, self._is_first_call = self._is_first_call, False
        self.outcome.was_due = self._is_turn
        self.outcome.took_effect |= self._is_turn and self._other is None
        handling: AbstractContextManager[Call]
        if self._views.have_labels and is_first_call and self._other is not None:
            handling = self._compared(plan, call, self._other, self._watch)
        else:
            is_perturbed = self._is_turn and not self._views.have_labels and self._settings.perturbs_users_pass
            handling = self._alone(plan, call, perturbing(self._nuisance, self._generator) if is_perturbed else [])
        with handling as hooked:
            yield hooked

    @contextmanager
    def _beside_the_step(self, plan: Plan, call: Call) -> Iterator[Call]:
        assert self._other is not None
        with self._compared(plan, call, self._other) as hooked:
            yield hooked
        raise StopPass

    @contextmanager
    def _compared(
        self, plan: Plan, call: Call, other: Call, watch: Callable[[Tensor], None] | None = None
    ) -> Iterator[Call]:
        settings = self._settings
        passes = Passes(plan, call, differentiable=settings.second_pass_has_gradient)
        with passes.first(watch=watch) as hooked:
            yield hooked
        own, others = with_gradient(passes, passes.first_features()), passes.second_on(other)
        if not own or len(own) != len(others):  # the encoder dropped layers, and not the same ones for both views
            self.outcome.was_due = False
            return
        pairs = [
            _comparable(a, plan.tokens_in(call), b, plan.tokens_in(other)) for a, b in zip(own, others, strict=True)
        ]
        seen, unseen = (list(side) for side in zip(*pairs, strict=True))
        clean, perturbed = (unseen, seen) if settings.perturbs_users_pass else (seen, unseen)
        self._keep(CallPenalty(settings.drift(clean, perturbed, passes), own, clean[-1]), 1 / settings.fraction)


def _comparable(a: Tensor, a_tokens: Tensor | None, b: Tensor, b_tokens: Tensor | None) -> tuple[Tensor, Tensor]:
    """A sequence's positions need not correspond between the views, so it is averaged, as are maps of two sizes."""
    if a.ndim == 3 or a.shape != b.shape:
        a, b = one_vector_a_row(a, a_tokens), one_vector_a_row(b, b_tokens)
    if a.shape != b.shape:
        raise PMHError(
            f"SecondView: the two views' features have the shapes {tuple(a.shape)} and {tuple(b.shape)}, so they "
            "cannot be compared. Pass a layer that gives one vector for each sample as `layers`."
        )
    return a, b
