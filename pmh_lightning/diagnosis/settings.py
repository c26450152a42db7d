"""The tests that a diagnosis runs, and their sizes for the inputs at hand."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from pmh_lightning.diagnosis.corruptions import CORRUPTIONS
from pmh_lightning.errors import PMHError, require_choice, require_number
from pmh_lightning.estimate import PGD
from pmh_lightning.extras import missing_extra
from pmh_lightning.nuisance import InPixels, Isotropic

_FOR_PIXELS = {"noise": (0.01, 0.05, 0.1, 0.2), "radii": (1 / 255, 2 / 255, 4 / 255)}
#: As shares of the inputs' standard deviation.
_FOR_OTHERS = {"noise": (0.03, 0.1, 0.3, 1.0), "radii": (0.01, 0.03, 0.1)}
_ROUNDING = 0.02


@dataclass(frozen=True)
class Tests:
    """``units`` turn inputs into pixels, or else leave them as they are."""

    noise: list[float]
    radii: list[float]
    attack_steps: int
    corruptions: list[str]
    units: InPixels

    def attack(self, name: str, radius: float) -> PGD:
        units = self.units
        steps, size = (1, radius) if name == "fgsm" else (self.attack_steps, None)
        return PGD(
            radius,
            steps,
            step_size=size,
            random_start=name != "fgsm",
            mean=units.mean,
            std=units.std,
            clamp=units.clamp,
        )


@dataclass(frozen=True)
class Request:
    """The user's arguments, of which None is for the default."""

    noise: Sequence[float] | None
    radii: Sequence[float] | None
    attack_steps: int
    corruptions: Sequence[str] | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None

    def __post_init__(self) -> None:
        for name, levels in (("noise", self.noise), ("radii", self.radii), ("corruptions", self.corruptions)):
            if levels is not None and (isinstance(levels, str) or not isinstance(levels, Sequence)):
                raise PMHError(f"`{name}`: got {levels!r}, but it must be a list, which may be empty.")
            for level in levels or ():
                if name == "corruptions":
                    require_choice(name, str(level).lower(), CORRUPTIONS)
                else:
                    require_number(name, level, positive=True)
        require_number("attack_steps", self.attack_steps, positive=True)

    def for_inputs(self, x: Tensor, notes: list[str]) -> Tests:
        x, mean, std = x.float(), 0.0 if self.mean is None else self.mean, 1.0 if self.std is None else self.std
        units = InPixels(Isotropic(0), mean=mean, std=std, clamp=(0, 1))
        is_image, is_declared = x.ndim == 4 and x.shape[1] in (1, 3), self.mean is not None or self.std is not None
        if is_declared:
            units.check(x)
        are_pixels = is_declared or (is_image and -_ROUNDING <= float(x.min()) <= float(x.max()) <= 1 + _ROUNDING)
        defaults = (
            _FOR_PIXELS
            if are_pixels
            else {
                name: tuple(float(f"{share * (float(x.std()) or 1):.2g}") for share in shares)
                for name, shares in _FOR_OTHERS.items()
            }
        )
        noise, radii = (
            sorted(set(defaults[name] if given is None else given))
            for name, given in (("noise", self.noise), ("radii", self.radii))
        )
        corruptions = [name.lower() for name in (CORRUPTIONS if self.corruptions is None else self.corruptions)]
        if corruptions and (obstacle := _obstacle_to_corruptions(x, is_image, are_pixels)):
            if self.corruptions:
                raise PMHError(f"`corruptions`: {obstacle}")
            notes += [f"No corruptions were tried: {obstacle}"] * is_image
            corruptions = []
        return Tests(noise, radii, int(self.attack_steps), corruptions, units if are_pixels else InPixels(Isotropic(0)))


def _obstacle_to_corruptions(x: Tensor, is_image: bool, are_pixels: bool) -> str | None:
    if not is_image:
        return f"they need images of one or three channels, and a batch has shape {tuple(x.shape)}."
    if not are_pixels:
        return (
            f"the images run from {x.min():.3g} to {x.max():.3g}. Give the `mean` and `std` that they were normalised "
            "with."
        )
    if importlib.util.find_spec("torchvision") is None:
        return missing_extra("torchvision")
    return None
