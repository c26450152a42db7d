"""Changes to pixels ``(..., channels, height, width)`` that run from 0 to 1, each by a given amount.

The diagnosis and the tasks shift their test images with these. Random ones draw from the global generator.
"""

import math
from typing import Any

import torch
from torch import Tensor


def noise(sigma: float, pixels: Tensor) -> Tensor:
    return (pixels + sigma * torch.randn_like(pixels)).clamp(0, 1)


def gaussian_blur(sigma: float, pixels: Tensor) -> Tensor:
    if sigma == 0:
        return pixels
    radius = min(math.ceil(3 * sigma), min(pixels.shape[-2:]) - 1)
    return _transforms().functional.gaussian_blur(pixels, 2 * radius + 1, sigma)


def jpeg(quality: float, pixels: Tensor) -> Tensor:
    as_bytes = (255 * pixels).round().to("cpu", torch.uint8).contiguous()
    return _transforms().functional.jpeg(as_bytes, round(quality)).to(pixels) / 255


def brightness(factor: float, pixels: Tensor) -> Tensor:
    return _transforms().functional.adjust_brightness(pixels, factor)


def contrast(factor: float, pixels: Tensor) -> Tensor:
    return _transforms().functional.adjust_contrast(pixels, factor)


def saturation(factor: float, pixels: Tensor) -> Tensor:
    return _transforms().functional.adjust_saturation(pixels, factor)


def gamma(power: float, pixels: Tensor) -> Tensor:
    return _transforms().functional.adjust_gamma(pixels, power)


def occlusion(area: float, pixels: Tensor) -> Tensor:
    """A black rectangle of the image's own proportions hides this share of it."""
    height, width = (round(side * math.sqrt(area)) for side in pixels.shape[-2:])
    top = int(torch.randint(pixels.shape[-2] - height + 1, ()))
    left = int(torch.randint(pixels.shape[-1] - width + 1, ()))
    return _transforms().functional.erase(pixels, top, left, height, width, pixels.new_zeros(1))


def rotation(degrees: float, pixels: Tensor) -> Tensor:
    return _transforms().functional.rotate(pixels, degrees, _transforms().InterpolationMode.BILINEAR)


def _transforms() -> Any:
    from torchvision.transforms import v2  # an extra

    return v2
