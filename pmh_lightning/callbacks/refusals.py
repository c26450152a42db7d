"""Set-ups in which the penalty would be wrong, refused before the first optimiser step."""

import inspect

from lightning.pytorch import Trainer

from pmh_lightning.callbacks.plan import Plan
from pmh_lightning.callbacks.probe import Findings
from pmh_lightning.callbacks.settings import Settings
from pmh_lightning.errors import PMHError


def check_trainer(trainer: Trainer, settings: Settings, pmh_callbacks: int) -> None:
    if not settings.task_mix:
        return
    module = trainer.lightning_module
    conflicts = {
        "manual optimisation, where the step would also update the weights twice": not module.automatic_optimization,
        "a step that reads from dataloader_iter": "dataloader_iter"
        in inspect.signature(module.training_step).parameters,
        "a second PMHCallback": pmh_callbacks > 1,
    }
    for conflict, holds in conflicts.items():
        if holds:
            raise PMHError(
                f"task_mix runs training_step twice, which cannot be combined with {conflict}. "
                "Use scheme='mixed', whose task loss sees perturbed rows in one pass."
            )


def check_checkpointing(plan: Plan, findings: Findings, settings: Settings) -> None:
    """A checkpointed block is recomputed in the backward pass, when our hooks are gone."""
    check_sites_are_not_checkpointed(plan, findings)
    if plan.is_checkpointed and settings.takes_derivatives:
        raise PMHError(
            f"penalty={settings.penalty!r} cannot be used with gradient checkpointing, whose recomputation carries no "
            "tangents. Use penalty='difference'."
        )
    recomputed = [layer for layer in plan.batch_norms if layer in findings.checkpointed and layer.training]
    if recomputed and not settings.perturbs_users_pass:
        raise PMHError(
            "scheme='paired' cannot be used with BatchNorm inside a gradient checkpoint, whose recomputation would "
            "use other statistics. Use scheme='mixed'."
        )


def check_sites_are_not_checkpointed(plan: Plan, findings: Findings) -> None:
    for site in plan.sites.values():
        if plan.encoder.module in findings.checkpointed or site.module in findings.checkpointed:
            raise PMHError(
                f"δ would be added to {site} inside a gradient checkpoint, whose recomputation would not see it. "
                "Name a module or method that holds the whole checkpoint as encoder, and inject before the checkpoint."
            )


def check_widths(findings: Findings, settings: Settings) -> None:
    for tap, shape in findings.shapes.items():
        if settings.normalize and shape[1:].numel() == 1:
            raise PMHError(
                f"φ, {tap}, is one number a row, which normalising turns into ±1, so the penalty would move nothing. "
                "Name a wider layer as layers, or pass normalize=False."
            )


def check_gradient_path(plan: Plan, trainer: Trainer) -> None:
    """A parameter that requires gradient still does not learn if no optimiser holds it."""
    optimised = {p for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]}
    holds_copies = optimised.isdisjoint(plan.model.parameters())  # as an optimiser with master weights does
    for tap, parameters in plan.upstream.items():
        if not any(p.requires_grad and (holds_copies or p in optimised) for p in parameters):
            raise no_gradient_path(str(tap))


def no_gradient_path(features: str) -> PMHError:
    return PMHError(
        f"The penalty has no gradient path: nothing trainable comes before {features}. Unfreeze the encoder and give "
        "it to an optimiser, or name a later layer, such as the head, as layers. If it is unfrozen later, set warmup "
        "to last until then. Under gradient checkpointing, use use_reentrant=False."
    )
