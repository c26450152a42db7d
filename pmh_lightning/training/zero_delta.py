"""With δ = 0, training under the callback must be plain training. That is tried before the first perturbed step."""

from dataclasses import replace

from pmh_lightning._engine import DryRun, Interceptor, require_same_step
from pmh_lightning.nuisance import Isotropic, Nuisance
from pmh_lightning.nuisance.placed import map_placements
from pmh_lightning.training.schedule import Progress
from pmh_lightning.training.settings import StepSettings
from pmh_lightning.training.step import PerturbedStep


def require_plain_step_at_zero_delta(
    dry_run: DryRun, interceptor: Interceptor, settings: StepSettings, nuisance: Nuisance
) -> bool:
    """Raise if a step differs. Returns False if this batch cannot tell, since the step skips it."""
    if settings.takes_derivatives:
        settings = replace(settings, penalty="jvp")  # zero has no directions for the exact penalty to follow
    zero = map_placements(nuisance, lambda place: Isotropic(0))
    # The first batch is always perturbed. Discovery has seen that the features agree, so the penalty needs no weight,
    # which would only magnify rounding.
    step = PerturbedStep(dry_run.loop, interceptor, settings, zero, weight=0, progress=Progress(0, 0), seed=0)
    return not require_same_step(dry_run, step.run) or step.outcome.was_due
