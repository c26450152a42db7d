from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from pmh_lightning._batches.reading import Rows
from pmh_lightning._engine import Passes
from pmh_lightning.errors import PMHError, require_choice, require_number
from pmh_lightning.nuisance import Generic, Nuisance, PerPosition, Subspace
from pmh_lightning.nuisance.base import innermost
from pmh_lightning.nuisance.controls import ARMS, Arm
from pmh_lightning.penalty import drift_penalty

Scheme = Literal["mixed", "paired"]
Unit = Literal["staggered", "rows", "batches"]
Penalty = Literal["difference", "jvp", "exact"]
#: From each layer's clean features, its perturbed ones, and the encoder's input tensors by name, to the penalty.
Distance = Callable[[list[Tensor], list[Tensor], dict[str, Tensor]], Tensor]


@dataclass(frozen=True)
class Arguments:
    """What the user gave, in whichever loop. ``PMHCallback`` describes each."""

    nuisance: Nuisance
    encoder: str | None = None
    layers: str | Sequence[str] | None = None
    inject: str | None = None
    arm: Arm = "matched"
    scheme: Scheme = "mixed"
    fraction: float = 0.25
    weight: float | None = None
    warmup: int | float = 0
    ramp: int | float | None = None
    cap: float | None = None
    normalize: bool = True
    stop_gradient: bool | None = None
    task_mix: float = 0.0
    penalty: Penalty = "difference"
    signal: Tensor | Subspace | PerPosition | None = None
    unlabelled: Rows = None
    seed: int | None = None
    unit: Unit | None = None
    distance: Distance | None = None
    hard_cap: bool = False
    adapt: bool | None = None

    @staticmethod
    def of(nuisance: Nuisance | None, settings: dict[str, Any]) -> "Arguments":
        for name in settings:
            require_choice("settings", name, [field.name for field in fields(Arguments)])
        return Arguments(Generic() if nuisance is None else nuisance, **settings)

    @property
    def names_nuisance(self) -> bool:
        return not all(isinstance(part, Generic) for part in innermost(self.nuisance))

    @property
    def adapts(self) -> bool:
        if self.adapt and self.unlabelled is None:
            raise PMHError("`adapt`: there is nothing to adapt to. Pass the deployment's samples as `unlabelled`.")
        return self.unlabelled is not None and (not self.names_nuisance if self.adapt is None else self.adapt)

    def step_settings(self) -> "StepSettings":
        given = {field.name: getattr(self, field.name) for field in fields(StepSettings)}
        # Nothing says how a distance of the user's own grows with the features' movement.
        weight = 1.0 if self.weight is None and self.distance is not None else self.weight
        given.update(weight=weight, unit=self.unit or "staggered")
        return StepSettings(**given)


@dataclass(frozen=True)
class StepSettings:
    """The arguments of ``PMHCallback`` that shape a step, checked."""

    arm: Arm
    scheme: Scheme
    fraction: float
    #: None is the weight that sets itself.
    weight: float | None
    unit: Unit
    cap: float | None
    normalize: bool
    stop_gradient: bool | None
    task_mix: float
    penalty: Penalty
    distance: Distance | None = None
    hard_cap: bool = False

    def __post_init__(self) -> None:
        require_choice("arm", self.arm, ARMS)
        require_choice("scheme", self.scheme, get_args(Scheme))
        require_choice("penalty", self.penalty, get_args(Penalty))
        require_number("fraction", self.fraction, positive=True, at_most=1)
        require_choice("unit", self.unit, get_args(Unit))
        if self.weight is not None:
            require_number("weight", self.weight)
        require_number("task_mix", self.task_mix, at_most=1)
        if self.cap is not None:
            require_number("cap", self.cap, positive=True)
        if self.scheme == "mixed" and self.stop_gradient is False:
            raise PMHError(
                "`stop_gradient=False` needs `scheme='paired'`: under 'mixed' the clean features come from a pass "
                "without gradient."
            )
        if self.scheme == "mixed" and self.task_mix:
            raise PMHError(
                "`task_mix` needs `scheme='paired'`: under 'mixed' the task loss already sees perturbed samples."
            )
        if self.penalty != "difference" and (self.stop_gradient or self.task_mix):
            raise PMHError(
                f"`penalty={self.penalty!r}` is a derivative at the clean samples, with no second side for "
                "`stop_gradient` or `task_mix` to act on. Leave them out, or use `penalty='difference'`."
            )
        if self.hard_cap and self.cap is None:
            raise PMHError("`hard_cap` says how the cap acts, but there is none. Give a `cap`, such as 0.3.")
        if self.distance is not None and not callable(self.distance):
            raise PMHError(f"`distance`: got {self.distance!r}. Give a function of (clean, perturbed, inputs).")
        if self.distance is not None and self.penalty != "difference":
            raise PMHError(
                f"`distance` compares two passes, and `penalty={self.penalty!r}` makes one. Leave one of the two "
                "arguments out."
            )

    def drift(self, clean: list[Tensor], perturbed: list[Tensor], passes: Passes) -> Tensor:
        """The penalty between two passes' features. Unless ``distance`` says otherwise, it is averaged over layers."""
        clean = [layer.detach() for layer in clean] if self.stop_gradient else clean
        if self.distance is not None:
            found = self.distance(clean, perturbed, passes.inputs())
            if not (isinstance(found, Tensor) and found.ndim == 0 and found.requires_grad):
                raise PMHError("`distance`: it must return one number, as a tensor that keeps the features' gradient.")
            return found
        penalties = [drift_penalty(a, b, normalize=self.normalize) for a, b in zip(clean, perturbed, strict=True)]
        return penalties[0] if len(penalties) == 1 else torch.stack(penalties).mean()

    @property
    def takes_derivatives(self) -> bool:
        return self.penalises and self.penalty != "difference"

    @property
    def second_pass_has_gradient(self) -> bool:
        return self.takes_derivatives or not self.perturbs_users_pass

    @property
    def penalises(self) -> bool:
        return self.arm not in ("erm", "augment")

    @property
    def perturbs_users_pass(self) -> bool:
        """``augment`` does under either scheme unless ``task_mix`` shows it noise: it would otherwise be ``erm``."""
        return self.scheme == "mixed" or (self.arm == "augment" and not self.task_mix)
