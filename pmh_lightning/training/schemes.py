"""One function for each way of getting the penalty, once the user's pass through the encoder has run."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Generator, Tensor

from pmh_lightning._engine import Passes
from pmh_lightning._probing.perturbation import perturbing
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.training.checks import no_gradient_path
from pmh_lightning.training.derivatives import derivative_penalty
from pmh_lightning.training.settings import StepSettings


class CallPenalty(NamedTuple):
    """The penalty of one call of the encoder, the features of the user's pass, and the last layer's clean ones."""

    value: Tensor
    users_features: list[Tensor]
    clean_features: Tensor


def mixed(passes: Passes, nuisance: Nuisance, generator: Generator, settings: StepSettings) -> CallPenalty:
    """The user's pass saw x + δ. A second pass without gradient gives the clean features."""
    perturbed = with_gradient(passes, passes.first_features())
    clean = passes.second(is_last=True)
    return CallPenalty(settings.drift(clean, perturbed, passes), perturbed, clean[-1])


def paired(passes: Passes, nuisance: Nuisance, generator: Generator, settings: StepSettings) -> CallPenalty:
    """The user's pass saw x. A second pass with gradient sees x + δ."""
    clean = passes.first_features()
    perturbed = with_gradient(passes, passes.second(perturbing(nuisance, generator), is_last=True))
    return CallPenalty(settings.drift(clean, perturbed, passes), clean, clean[-1])


def derivative(passes: Passes, nuisance: Nuisance, generator: Generator, settings: StepSettings) -> CallPenalty:
    """Further passes over the clean samples carry a tangent along δ, whatever the user's pass saw."""
    features = with_gradient(passes, passes.first_features())
    return CallPenalty(derivative_penalty(passes, nuisance, generator, settings), features, features[-1])


def scheme_of(settings: StepSettings) -> Callable[[Passes, Nuisance, Generator, StepSettings], CallPenalty]:
    return derivative if settings.takes_derivatives else mixed if settings.perturbs_users_pass else paired


def with_gradient(passes: Passes, features: list[Tensor]) -> list[Tensor]:
    """``features``, or an error if the penalty could not move one of their layers."""
    for tap, layer in zip(passes.taps, features, strict=True):
        if not layer.requires_grad:
            raise no_gradient_path(str(tap))
    return features
