"""Set-ups in which the penalty would be wrong, refused before the first optimiser step."""

from collections.abc import Sequence

from torch.optim import Optimizer

from pmh_lightning._engine import (
    Loop,
    NoGradientPath,
    Observations,
    Plan,
    is_sharded,
    is_synchronised,
    require_sites_outside_checkpoints,
)
from pmh_lightning._probing.perturbation import require_suitable, require_targets_kept
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Nuisance, SecondView
from pmh_lightning.nuisance.placed import placements
from pmh_lightning.training.derivatives import required_factor
from pmh_lightning.training.settings import StepSettings


def check_loop(loop: Loop, settings: StepSettings, pmh_callbacks: int) -> None:
    if not settings.task_mix:
        return
    conflicts = {
        "manual optimisation, where the step would also update the weights twice": not loop.returns_loss,
        "a step that reads from `dataloader_iter`": not loop.takes_batches,
        "a second PMHCallback": pmh_callbacks > 1,
    }
    for conflict, holds in conflicts.items():
        if holds:
            raise PMHError(
                f"`task_mix` runs `training_step` twice, which cannot be combined with {conflict}. Use "
                "`scheme='mixed'`, whose task loss sees perturbed samples in one pass."
            )


def check_plan(plan: Plan, observations: Observations, settings: StepSettings, of_arm: Nuisance | None) -> None:
    """``of_arm`` is what the arm perturbs with, unless that has yet to be estimated."""
    if of_arm is not None:
        require_suitable(of_arm, plan, observations)
        require_targets_kept(of_arm, plan)
        if settings.takes_derivatives and settings.penalty == "exact":
            for place in placements(of_arm):
                required_factor(place.nuisance, observations.at_sites[place.layer])
    _check_checkpointing(plan, settings)
    if settings.takes_derivatives and is_sharded(plan.model):
        raise PMHError(
            f"`penalty={settings.penalty!r}` cannot be used with FSDP, whose hooks carry no tangents. Use "
            "`penalty='difference'`."
        )
    if settings.penalises:
        _check_widths(observations, settings)


def check_second_view(
    loop: Loop, view: SecondView, settings: StepSettings, has_unlabelled: bool, pmh_callbacks: int
) -> None:
    conflicts = {
        "`task_mix`": bool(settings.task_mix),
        f"`penalty={settings.penalty!r}`": settings.penalty != "difference",
        "`unlabelled`": has_unlabelled,
        "a second PMHCallback": pmh_callbacks > 1,
        "manual optimisation, if it is given as `pairs`": view.pairs is not None and not loop.returns_loss,
    }
    for conflict, holds in conflicts.items():
        if holds:
            raise PMHError(
                f"A SecondView cannot be combined with {conflict}. Leave that out, or fit a nuisance to the two views "
                "with `estimate.from_pairs`."
            )


def why_whole_batches(plan: Plan, settings: StepSettings, nuisance: Nuisance) -> str | None:
    if isinstance(nuisance, SecondView):
        return "a second view replaces a whole batch"
    if settings.unit == "staggered" and not settings.perturbs_users_pass:
        return "the task loss sees no δ under `scheme='paired'`"
    if settings.task_mix:
        return "`task_mix` needs the loss of a whole batch"
    if settings.second_pass_has_gradient and any(map(is_synchronised, plan.batch_norms)):
        return "SyncBatchNorm needs a second pass on every rank or on none"
    return None


def _check_checkpointing(plan: Plan, settings: StepSettings) -> None:
    require_sites_outside_checkpoints(plan)
    if plan.checkpointed and settings.takes_derivatives:
        raise PMHError(
            f"`penalty={settings.penalty!r}` cannot be used with gradient checkpointing, whose recomputation carries "
            "no tangents. Use `penalty='difference'`."
        )
    recomputed = [layer for layer in plan.batch_norms if layer in plan.checkpointed and layer.training]
    if recomputed and not settings.perturbs_users_pass:
        raise PMHError(
            "`scheme='paired'` cannot be used with BatchNorm inside a gradient checkpoint, whose recomputation would "
            "use other statistics. Use `scheme='mixed'`."
        )


def _check_widths(observations: Observations, settings: StepSettings) -> None:
    for tap, shape in observations.shapes.items():
        if settings.normalize and settings.distance is None and shape[1:].numel() == 1:
            raise PMHError(
                f"The features, {tap}, are one number for each sample. Normalising turns that into ±1, so the penalty "
                "would move nothing. Pass a wider layer as `layers`, or pass `normalize=False`."
            )


def check_gradient_path(plan: Plan, optimizers: Sequence[Optimizer]) -> None:
    """A parameter that requires gradient still does not learn if no optimiser holds it."""
    optimised = {p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    # An optimiser may hold master weights, or shards, in place of the parameters that the passes use.
    holds_copies = is_sharded(plan.model) or optimised.isdisjoint(plan.model.parameters())
    for tap, parameters in plan.upstream.items():
        if not any(p.requires_grad and (holds_copies or p in optimised) for p in parameters):
            raise no_gradient_path(str(tap))


def no_gradient_path(features: str) -> PMHError:
    return NoGradientPath(
        f"The penalty has no gradient path: nothing trainable comes before {features}. Unfreeze the encoder and give "
        "it to an optimiser, or pass a later layer, such as the head, as `layers`. If it is unfrozen later, set "
        "`warmup` to last until then. Under gradient checkpointing, use `use_reentrant=False`."
    )
