"""The penalty from Jacobian-vector products, in the callback's passes."""

from functools import partial

import torch
from torch import Generator, Tensor

from pmh_lightning._engine import Edit, Passes
from pmh_lightning._forward_mode import forward_mode, with_tangent
from pmh_lightning._probing.perturbation import edits_for
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.nuisance.factor import factor
from pmh_lightning.nuisance.isotropic import MOST_COORDINATES
from pmh_lightning.nuisance.placed import placements
from pmh_lightning.penalty import tangent_energy
from pmh_lightning.training.settings import StepSettings


def derivative_penalty(passes: Passes, nuisance: Nuisance, generator: Generator, settings: StepSettings) -> Tensor:
    if settings.penalty == "exact":
        return _exact_penalty(passes, nuisance, settings.normalize)
    return _sampled_penalty(passes, nuisance, generator, settings.normalize)


def _sampled_penalty(passes: Passes, nuisance: Nuisance, generator: Generator, normalize: bool) -> Tensor:
    """‖Jδ‖² for one δ a sample, whose mean is Tr(JᵀJΣ)."""
    edits = edits_for(nuisance, lambda part: lambda x: with_tangent(x, part.sample(x.detach(), generator)))
    return _energy(passes, edits, normalize)


def _exact_penalty(passes: Passes, nuisance: Nuisance, normalize: bool) -> Tensor:
    """Tr(JᵀJΣ), from one pass for each row of Σ's factor."""
    terms = []
    for part in placements(nuisance):
        directions = _Directions(part.nuisance)
        while not directions.are_used_up:
            terms.append(_energy(passes, [Edit(directions.follow_next, part.layer, part.tokens)], normalize))
    return torch.stack(terms).sum()


def required_factor(nuisance: Nuisance, x: Tensor) -> Tensor:
    if (directions := factor(nuisance, x)) is None:
        raise PMHError(
            f"`penalty='exact'` takes one pass for each direction of the nuisance, but {nuisance!r} has no short list "
            f"of directions. Isotropic noise has one only if a sample holds at most {MOST_COORDINATES} numbers. Use "
            "`penalty='jvp'`."
        )
    return directions


class _Directions:
    """They are known only once a pass has shown the shape of the tensor that they change."""

    def __init__(self, nuisance: Nuisance) -> None:
        self._factor = partial(required_factor, nuisance)
        self._left: list[Tensor] | None = None

    @property
    def are_used_up(self) -> bool:
        return self._left is not None and not self._left

    def follow_next(self, x: Tensor) -> Tensor:
        if self._left is None:
            self._left = list(self._factor(x.detach()))
        return with_tangent(x, self._left.pop())


def _energy(passes: Passes, edits: list[Edit], normalize: bool) -> Tensor:
    try:
        with forward_mode():
            return torch.stack([tangent_energy(layer, normalize) for layer in passes.second(edits)]).mean()
    except NotImplementedError as error:
        raise PMHError(
            "`penalty`: the encoder has an operation without a forward-mode derivative "
            f"({str(error).splitlines()[0]}). Use `penalty='difference'`."
        ) from error
