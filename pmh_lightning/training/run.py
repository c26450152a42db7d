"""PMH from the first batch of a training to its last, in any loop."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from pmh_lightning._batches.reading import require_rereadable
from pmh_lightning._engine import DryRun, Interceptor, Loop, Observations, Plan, has_lazy_layers, loss_of
from pmh_lightning._probing.perturbation import interceptor_for
from pmh_lightning._probing.views import ViewBatches
from pmh_lightning._storage.migrations.training import STATE_FORMAT, upgraded_state
from pmh_lightning.nuisance import Generic, ImageMixture, Nuisance, SecondView
from pmh_lightning.nuisance.base import require_nuisance
from pmh_lightning.nuisance.generic import grid_of_samples
from pmh_lightning.randomness import derive_seed
from pmh_lightning.training import checks
from pmh_lightning.training.adapting.restyling import Restyling
from pmh_lightning.training.adapting.run import Adaptation
from pmh_lightning.training.arms import ArmNuisance
from pmh_lightning.training.balance import Balance
from pmh_lightning.training.health import Health
from pmh_lightning.training.schedule import Progress, Schedule
from pmh_lightning.training.settings import Arguments
from pmh_lightning.training.step import Outcome, PerturbedStep, Weighting
from pmh_lightning.training.unlabelled import UnlabelledRows
from pmh_lightning.training.view_step import ViewStep
from pmh_lightning.training.zero_delta import ZeroDeltaCheck

#: Is given the user's step and its arguments, runs it, and returns its output with the penalty in the loss.
StepWrapper = Callable[..., Any]

_IMAGES_SHOWN = 8


class Training:
    """A loop calls ``attach`` and ``start`` once, ``begin_batch`` and ``end_batch`` for each batch, and ``finish``."""

    def __init__(self, arguments: Arguments) -> None:
        require_nuisance("nuisance", arguments.nuisance)
        require_rereadable("unlabelled", arguments.unlabelled)
        self.arguments, self.settings = arguments, arguments.step_settings()
        self._schedule = Schedule(arguments.warmup, arguments.ramp)
        adapts = arguments.adapts and arguments.arm != "erm"
        restyling = Restyling(arguments.nuisance) if adapts and not arguments.names_nuisance else None
        self._adaptation = Adaptation(arguments.unlabelled, restyling) if adapts else None
        self.arm = ArmNuisance(arguments.arm, restyling or arguments.nuisance, arguments.signal)
        self._seed, self.batches = arguments.seed, 0
        self._balance = Balance(arguments.normalize)
        #: What was found in the model, as the user was told it.
        self.announced: str | None = None
        self._live: tuple[Loop, Interceptor] | None = None
        self._unlabelled: UnlabelledRows | None = None
        self._views: ViewBatches | None = None
        self._unseen_images: Tensor | None = None

    @property
    def estimate(self) -> Nuisance | None:
        return self.arm.estimation.result

    def state_dict(self) -> dict[str, Any]:
        own: dict[str, Any] = {"format": STATE_FORMAT, "seed": self._seed, "batches": self.batches}
        own |= {"total_steps": self._schedule.total_steps, "unit": self.settings.unit, "weight": self.settings.weight}
        own["adaptation"] = self._adaptation and self._adaptation.state_dict()
        return own | self._balance.state_dict() | self.arm.state_dict()

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        state, given = upgraded_state(stored), self.arguments
        if given.seed not in (None, state["seed"]) and state["seed"] is not None:
            rank_zero_warn(f"`seed` is {state['seed']}, as in the training that is resumed, and not {given.seed}.")
        self._seed = self._seed if state["seed"] is None else state["seed"]  # it is drawn when training starts
        self.batches = state["batches"]
        self._schedule.total_steps = state["total_steps"]
        weight = state["weight"] if given.step_settings().weight is None else given.step_settings().weight
        self.settings = replace(self.settings, unit=given.unit or state["unit"], weight=weight)
        self._balance.load_state_dict(state)
        self.arm.load_state_dict(state)
        if self._adaptation is not None and state["adaptation"] is not None:
            self._adaptation.load_state_dict(state["adaptation"])

    def check_loop(self, loop: Loop, position: int = 0, count: int = 1) -> None:
        """Refuse a loop that these settings do not suit. This is the one at ``position`` of ``count`` PMH callbacks."""
        self._seed = loop.broadcast(derive_seed(torch.initial_seed(), position) if self._seed is None else self._seed)
        checks.check_loop(loop, self.settings, count)
        if isinstance(self.arguments.nuisance, SecondView):
            has_unlabelled = self.arguments.unlabelled is not None
            checks.check_second_view(loop, self.arguments.nuisance, self.settings, has_unlabelled, count)

    def attach(self, loop: Loop) -> None:
        """Look up the user's names in the model, which must be built by now."""
        given = self.arguments
        names, approve = (given.encoder, given.layers, given.inject), partial(self._approve, loop)
        self._live = loop, interceptor_for(given.nuisance, loop.module, names, approve, needs_gradient=True)
        self.health = Health(self.settings.normalize)
        self._has_gradient_path, self._zero_delta = False, ZeroDeltaCheck(*self._live, self.settings)
        self._factor: float | None = None
        self._lacks_reading, self._has_said_how_it_adapts = True, False
        self._outcome, self.announced = Outcome(), None

    def start(self, *, is_trial: bool = False) -> None:
        """Call this once any state has been loaded. A trial of a few steps need not outlast the warm-up."""
        loop, given = self._loop, self.arguments
        if self._balance.sensitivity is not None:  # a checkpoint may have been loaded onto another device
            self._balance.sensitivity = self._balance.sensitivity.to(loop.device)
        if self.settings.arm != "erm":
            self._schedule.start(loop.total_steps(), is_trial=is_trial)
            if self.batches and self._schedule.factor(loop.steps_taken(self.batches) - 1) is not None:
                self.health.note_earlier_training()
        if self._adaptation is not None:
            self._adaptation.start(loop, self._schedule.total_steps)
        elif given.unlabelled is not None and self.settings.penalises:
            self._unlabelled = UnlabelledRows(loop, given.unlabelled, self.settings)
        if isinstance(given.nuisance, SecondView) and self.settings.arm in ("matched", "augment"):
            self._views = ViewBatches(loop, given.nuisance)

    def begin_batch(self, batch: Any, batch_idx: int = 0) -> StepWrapper | None:
        """What the step must run inside for this batch, or None if it runs untouched."""
        if self.settings.arm == "erm":
            return None
        loop, interceptor = self._loop, self._interceptor
        assert self._seed is not None
        make_dry_run = partial(DryRun, loop, interceptor, batch, batch_idx)
        self.after_backward()
        self._lacks_reading = self._balance.sensitivity is None
        self._outcome, progress = Outcome(), Progress(self.batches, loop.epoch)
        self._factor = self._schedule.factor(loop.steps_taken(self.batches))
        self.arm.prepare(make_dry_run, progress.epochs, self._seed, is_warming_up=self._factor is None)
        self.batches += 1
        if progress.batches == 0 and has_lazy_layers(loop.module):
            return None  # they take their sizes from this step
        if self._factor is None and self.announced:
            return None
        if self._factor is None:
            return partial(self._discovering_step, make_dry_run() if loop.takes_batches else None)
        weighting = self._weighting(progress)
        if weighting.reading is None and self._adaptation is None and not self._takes_batch(progress):
            return None
        has_own_batches = self._adaptation or self._unlabelled or self._views
        needs_dry_run = has_own_batches or (not self._zero_delta.is_done and loop.takes_batches)
        return partial(self._perturbed_step, progress, weighting, make_dry_run() if needs_dry_run else None)

    def end_batch(self, output: Any, *, may_wait: bool) -> None:
        """``may_wait`` says that the loop waits for the device after this batch anyway."""
        if self.settings.arm == "erm":
            return
        self.health.note(self._outcome, gave_loss=self._gave_loss(output))
        if may_wait:
            self.health.review()

    def after_backward(self) -> None:
        """A loop that can call this before it saves a checkpoint resumes exactly, also in several processes."""
        self._balance.take_in_reading(self._loop)

    def logged_values(self) -> dict[str, Tensor]:
        """Those of the batch that has just ended. A step without a penalty gives a fixed weight alone."""
        if not self.settings.penalises:
            return {}
        outcome = self._outcome
        weight, factor = outcome.weight, self._factor or 0
        if self.settings.weight is not None:
            weight = _as_tensor(self.settings.weight * factor)
        elif not factor or self._lacks_reading:
            weight = _as_tensor(0.0)
        values = {"weight": weight, "penalty": outcome.penalty, "share": outcome.share}
        values["confusion"] = None if self._adaptation is None else self._adaptation.confusion
        return {name: value for name, value in values.items() if value is not None}

    def preview(self) -> Tensor | None:
        """Images of the first batch above perturbed copies, once, if the nuisance was chosen and not named."""
        images, self._unseen_images = self._unseen_images, None
        return None if images is None else grid_of_samples(self.arguments.nuisance, images)

    def finish(self, *, is_trial: bool = False) -> None:
        """Let go of the model and the data, and warn if the penalty has not done its job."""
        self._live = self._unlabelled = self._views = None
        if self._adaptation is not None:
            self._adaptation.finish()
        if not is_trial:
            self.health.review_at_end()

    @property
    def _loop(self) -> Loop:
        assert self._live is not None
        return self._live[0]

    @property
    def _interceptor(self) -> Interceptor:
        assert self._live is not None
        return self._live[1]

    def _gave_loss(self, output: Any) -> bool:
        return not self._loop.returns_loss or loss_of(output) is not None

    def _takes_batch(self, progress: Progress) -> bool:
        """Steps with nothing to perturb run untouched, but for the first, which shows what the encoder is."""
        plan = self._interceptor.plan
        takes_rows = plan is None or plan.row_inputs or (self.settings.unit == "staggered" and plan.sample_input)
        return bool(takes_rows) or progress.rounded(self.settings.fraction) > 0

    def _weighting(self, progress: Progress) -> Weighting:
        assert self._factor is not None
        if self.settings.weight is not None or not self.settings.penalises:
            return Weighting((self.settings.weight or 0) * self._factor)
        sensitivity = self._balance.sensitivity
        if not self._balance.is_due(progress.batches):
            return Weighting(self._factor, sensitivity)
        # Until there is a reading, the penalty is computed with no weight, so that it is checked and logged.
        return Weighting(0, reading=self._balance.new_reading(), has_penalty=sensitivity is None)

    def _discovering_step(self, dry_run: DryRun | None, step: Callable[..., Any], *args: Any) -> Any:
        """A step of the warm-up, in which the encoder is looked for and tried, so that mistakes show early."""
        assert self.arm.current is not None
        self._zero_delta.run_in_warm_up(dry_run, self.arm.current)
        with self._interceptor.intercepting(None, may_wait=True):
            return self._concluded(step(*args))

    def _perturbed_step(
        self, progress: Progress, weighting: Weighting, dry_run: DryRun | None, step: Callable[..., Any], *args: Any
    ) -> Any:
        loop, interceptor, nuisance = self._loop, self._interceptor, self.arm.current
        assert nuisance is not None
        assert self._seed is not None
        self._check_gradient_path_once(loop, interceptor.plan)
        self._zero_delta.run(dry_run, nuisance)
        seed = derive_seed(self._seed, loop.rank, progress.batches)
        unlabelled, deployment = None, None
        has_turn = self.settings.unit == "rows" or progress.rounded(self.settings.fraction) > 0
        has_penalty = self.settings.penalises and weighting.has_penalty and has_turn
        if self._adaptation and dry_run:
            deployment = self._adaptation.pass_over_deployment(
                dry_run, self.settings, nuisance, progress.batches, seed, has_penalty=has_penalty
            )
            unlabelled = deployment.penalty
        elif self._unlabelled and dry_run and has_penalty:
            unlabelled = self._unlabelled.penalty(dry_run, nuisance, seed)
        make_step = partial(ViewStep, self._views, dry_run) if self._views and dry_run else PerturbedStep
        perturbed = make_step(
            loop,
            interceptor,
            self.settings,
            nuisance,
            weighting=weighting,
            progress=progress,
            seed=seed,
            unlabelled_penalty=unlabelled,
        )
        self._outcome = perturbed.outcome
        run = partial(perturbed.run, step, *args)
        if self._adaptation and dry_run and deployment:
            return self._concluded(self._adaptation.completed(run, dry_run, deployment, self._factor or 0.0))
        return self._concluded(run())

    def _concluded(self, output: Any) -> Any:
        """A step that gave a loss must have shown its encoder, and what was chosen is announced once."""
        if self._gave_loss(output):
            self._interceptor.require_found(self._loop.step_name)
        self._zero_delta.warn_if_skipped()
        plan, settings = self._interceptor.plan, self.settings
        if plan is not None and not self.announced:
            self.announced = f"{plan}."
            if isinstance(self.arguments.nuisance, Generic):
                self.announced += f" No nuisance was named, so δ is {self.arguments.nuisance._chosen!r}."
            has_rows = plan.sample_input if settings.unit == "staggered" else plan.row_inputs
            if not has_rows and settings.fraction < 1:
                reason = "" if settings.unit == "batches" else f", since {plan.why_whole}"
                self.announced += f" It takes {settings.fraction:.0%} of the batches whole{reason}."
            rank_zero_info(f"PMH ({settings.arm}, {settings.scheme}): {self.announced}")
        if self._adaptation and self._factor is not None and not self._has_said_how_it_adapts:
            rank_zero_info(f"PMH: {self._adaptation}")
            self._has_said_how_it_adapts = True
        return output

    def _approve(self, loop: Loop, plan: Plan, observations: Observations) -> str | None:
        checks.check_plan(plan, observations, self.settings, self.arm.current)
        self._check_gradient_path_once(loop, plan)
        nuisance = self.arguments.nuisance
        if isinstance(nuisance, Generic) and isinstance(nuisance._chosen, ImageMixture):
            self._unseen_images = observations.at_sites[None][:_IMAGES_SHOWN].clone()
        if self.settings.unit == "batches":
            return "`unit` is 'batches'"
        return checks.why_whole_batches(plan, self.settings, nuisance)

    def _check_gradient_path_once(self, loop: Loop, plan: Plan | None) -> None:
        """This waits until the warm-up has ended, since the encoder may be unfrozen during it."""
        if plan is not None and self.settings.penalises and self._factor is not None and not self._has_gradient_path:
            checks.check_gradient_path(plan, loop.optimizers)
            self._has_gradient_path = True


@lru_cache(maxsize=4)
def _as_tensor(weight: float) -> Tensor:
    """Once the ramp is over, a step without a penalty then adds no operation at all."""
    return torch.full((), weight, dtype=torch.float32, device="cpu")
