"""Changes to pixels ``(..., 3, height, width)`` that run from 0 to 1. Random ones draw from the global generator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2

from pmh_lightning.nuisance import InPixels, Isotropic

Shift = Callable[[Tensor], Tensor]


def pixel_noise(sigma: float = 0.1) -> InPixels:
    """Make a nuisance that adds Gaussian noise to the pixels, and then clamps them to [0, 1].

    Args:
        sigma: The standard deviation of the noise, for pixels that run from 0 to 1.

    Returns:
        The nuisance.
    """
    return InPixels(Isotropic(sigma), clamp=(0, 1))


def levels(change: Callable[[float, Tensor], Tensor], *amounts: float) -> dict[str, Shift]:
    """The change at each amount, under names such as ``noise_0.05``."""
    return {f"{change.__name__}_{amount:g}": partial(change, amount) for amount in amounts}


@dataclass(frozen=True)
class AtRandom:
    """A change by an amount that is drawn evenly between two bounds, for images as a loader gives them: in bytes."""

    change: Callable[[float, Tensor], Tensor]
    low: float
    high: float

    def __call__(self, images: Tensor) -> Tensor:
        amount = self.low + (self.high - self.low) * float(torch.rand(()))
        return self.change(amount, images / 255).mul(255).round().to(torch.uint8)

    def __repr__(self) -> str:
        """A study knows by it that it is resumed with the same settings."""
        return f"{self.change.__name__} from {self.low:g} to {self.high:g}"


def blur(side: float, pixels: Tensor) -> Tensor:
    """The mean over a square of an odd ``side``."""
    return F.avg_pool2d(pixels, int(side), stride=1, padding=int(side) // 2, count_include_pad=False)


def zoom(factor: float, pixels: Tensor) -> Tensor:
    return v2.functional.affine(pixels, 0, [0, 0], factor, [0, 0], v2.InterpolationMode.BILINEAR)
