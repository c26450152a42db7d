"""With δ = 0, training under the callback must be plain training."""

import warnings
from dataclasses import replace

from pmh_lightning._engine import DryRun, Interceptor, Loop, NoGradientPath, require_same_step
from pmh_lightning.errors import PMHWarning
from pmh_lightning.nuisance import Isotropic, Nuisance
from pmh_lightning.nuisance.placed import map_placements
from pmh_lightning.training.schedule import Progress
from pmh_lightning.training.settings import StepSettings
from pmh_lightning.training.step import PerturbedStep, Weighting


class ZeroDeltaCheck:
    """It is tried on the first batch, so that a fault costs no time, and again when a warm-up has ended."""

    def __init__(self, loop: Loop, interceptor: Interceptor, settings: StepSettings) -> None:
        if settings.takes_derivatives:
            settings = replace(settings, penalty="jvp")  # zero has no directions for the exact penalty to follow
        self._loop, self._interceptor, self._settings = loop, interceptor, settings
        self.is_done = False
        self._why_not: str | None = None
        self._was_tried_early = self._has_warned = False

    def run(self, dry_run: DryRun | None, nuisance: Nuisance) -> None:
        """Raise if a step differs. The check is not done if this batch cannot tell, since the step skips it."""
        if self.is_done:
            return
        if dry_run is None:
            self._why_not, self.is_done = "the step reads from `dataloader_iter`", True
            return
        zero = map_placements(nuisance, lambda place: Isotropic(0))
        # The first batch is always perturbed. Discovery has seen that the features agree, so the penalty needs no
        # weight, which would only magnify rounding.
        step = PerturbedStep(
            self._loop, self._interceptor, self._settings, zero, weighting=Weighting(0), progress=Progress(0, 0), seed=0
        )
        self._why_not = require_same_step(dry_run, step.run)
        self.is_done = self._why_not is not None or step.outcome.was_due

    def run_in_warm_up(self, dry_run: DryRun | None, nuisance: Nuisance) -> None:
        if self._was_tried_early:
            return
        try:
            self.run(dry_run, nuisance)
        except NoGradientPath:  # the encoder may be unfrozen by the time that the warm-up ends
            self.is_done = True
        self._was_tried_early, self.is_done = self.is_done, False

    def warn_if_skipped(self) -> None:
        """Call this after the real step, whose own error would say more."""
        if self._why_not is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"It could not be checked that a step with δ = 0 equals a plain step, since {self._why_not}. Training "
                "goes on, but an effect of your forward pass that cannot be undone would happen twice without notice. "
                "To have it checked, make the step depend on its batch and the model alone.",
                PMHWarning,
                stacklevel=1,
            )
