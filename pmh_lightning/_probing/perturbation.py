"""Joins a nuisance to the engine, which knows of sites and edits but of no nuisance."""

from collections.abc import Callable
from functools import partial

from torch import Generator, Tensor, nn

from pmh_lightning._engine import Approve, Edit, Interceptor, Names, Observations, Offset, Plan
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Generic, Nuisance
from pmh_lightning.nuisance.base import innermost
from pmh_lightning.nuisance.placed import placements


def interceptor_for(
    nuisance: Nuisance,
    model: nn.Module,
    names: Names,
    approve: Approve | None = None,
    *,
    needs_gradient: bool,
    within: str | None = None,
) -> Interceptor:
    """An interceptor with a site for each place where ``nuisance`` acts. It refuses sites that do not suit it."""
    places = [place.layer for place in placements(nuisance)]
    checked = partial(_approve, nuisance, approve)
    return Interceptor(model, names, checked, places=places, needs_gradient=needs_gradient, within=within)


def edits_for(nuisance: Nuisance, make: Callable[[Nuisance], Callable[[Tensor], Tensor]]) -> list[Edit]:
    """One edit for each place where ``nuisance`` acts. ``make`` is given the part of it that acts there."""
    return [Edit(make(place.nuisance), place.layer, place.tokens) for place in placements(nuisance)]


def perturbing(nuisance: Nuisance, generator: Generator, rows: Tensor | None = None) -> list[Edit]:
    """Edits that add a new δ each time, to ``rows`` or to all samples."""
    return edits_for(nuisance, lambda part: Offset(lambda x: part.sample(x, generator), rows))


def adding(delta: Tensor) -> list[Edit]:
    """The edit that adds this very δ at the default site."""

    def checked(x: Tensor) -> Tensor:
        if delta.shape != x.shape:
            raise PMHError(
                "Two runs of a step on one batch gave the encoder inputs of different shapes. Move whatever changes "
                "their shape out of the step and into the DataLoader."
            )
        return delta.to(x.dtype)

    return [Edit(Offset(checked, takes_padding=True))]


def require_suitable(nuisance: Nuisance, plan: Plan, observations: Observations) -> None:
    for place in placements(nuisance):
        site, x = plan.sites[place.layer], observations.at_sites[place.layer]
        for part in innermost(place.nuisance):
            if isinstance(part, Generic):
                part._choose(x, is_input=site.module is None, may_warp=plan.located_targets is None)
        place.nuisance.check(x)
        if place.tokens is not None and not isinstance(site.module, nn.Embedding):
            raise PMHError(
                f"AtTokens: δ is added to {site}, which is not an nn.Embedding. Pass the name of one as `inject`."
            )


def require_targets_kept(nuisance: Nuisance, plan: Plan) -> None:
    """Call this after ``require_suitable``, since a ``Transform`` is tried on images like those that it was shown."""
    for place in placements(nuisance):
        if plan.located_targets and place.nuisance.moves_pixels:
            raise PMHError(
                f"`nuisance`: {place.nuisance!r} moves pixels, but the targets are {plan.located_targets}, which would "
                "stay where they are and so be wrong. Use a nuisance that leaves things in place, such as `Blur` or a "
                "change of colour. Move images and targets together in your data set instead."
            )


def _approve(nuisance: Nuisance, approve: Approve | None, plan: Plan, observations: Observations) -> str | None:
    require_suitable(nuisance, plan, observations)
    return approve(plan, observations) if approve else None
