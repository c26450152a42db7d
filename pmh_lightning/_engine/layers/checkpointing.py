"""A checkpointed block is computed again in the backward pass, when our hooks are gone."""

import inspect

from pmh_lightning._engine.plan import Plan
from pmh_lightning.errors import PMHError


def is_inside_checkpoint() -> bool:
    """Gradient checkpointing has no public flag, but both of its forms are on the stack while they run."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None


def require_sites_outside_checkpoints(plan: Plan) -> None:
    for site in plan.sites.values():
        if plan.encoder.module in plan.checkpointed or site.module in plan.checkpointed:
            raise PMHError(
                f"δ would be added to {site} inside a gradient checkpoint, whose recomputation would not see it. Pass "
                "a module or method that holds the whole checkpoint as `encoder`, and a place before the checkpoint "
                "as `inject`."
            )
