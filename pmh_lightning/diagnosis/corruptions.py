"""Common corruptions at five severities, made of torchvision's transforms, for pixels from 0 to 1."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pmh_lightning.nuisance import Nuisance, Transform

#: What each severity from 1 to 5 stands for.
CORRUPTIONS = {
    "noise": (0.04, 0.08, 0.12, 0.18, 0.26),  # σ
    "blur": (1, 2, 3, 4, 6),  # σ in pixels at a side of 224, and with the root of the side for others
    "brightness": (1.2, 1.4, 1.7, 2.0, 2.5),  # a factor
    "contrast": (0.75, 0.5, 0.4, 0.3, 0.15),  # a factor
    "jpeg": (80, 50, 25, 15, 7),  # quality
    "occlusion": (0.05, 0.1, 0.2, 0.3, 0.4),  # the share of the image that a black patch hides
    "rotation": (5, 10, 20, 30, 45),  # degrees
}


def corruption(name: str, severity: int) -> Nuisance:
    from torchvision.transforms import v2  # an extra

    amount = CORRUPTIONS[name][severity - 1]

    def blurred(pixels: Tensor) -> Tensor:
        side = min(pixels.shape[-2:])
        sigma = amount * math.sqrt(side / 224)
        return v2.functional.gaussian_blur(pixels, 2 * min(math.ceil(3 * sigma), side - 1) + 1, sigma)

    def compressed(pixels: Tensor) -> Tensor:
        as_bytes = (255 * pixels).round().to("cpu", torch.uint8).contiguous()
        return v2.functional.jpeg(as_bytes, int(amount)) / 255

    def occluded(pixels: Tensor) -> Tensor:
        shape = pixels.shape[-2] / pixels.shape[-1]
        return v2.RandomErasing(p=1, scale=(amount, amount), ratio=(shape, shape))(pixels)

    changes: dict[str, Callable[[Tensor], Tensor]] = {
        "noise": lambda pixels: v2.functional.gaussian_noise(pixels, sigma=amount),
        "blur": blurred,
        "brightness": lambda pixels: v2.functional.adjust_brightness(pixels, amount),
        "contrast": lambda pixels: v2.functional.adjust_contrast(pixels, amount),
        "jpeg": compressed,
        "occlusion": occluded,
        "rotation": lambda pixels: v2.functional.rotate(pixels, amount, v2.InterpolationMode.BILINEAR),
    }
    return Transform(lambda pixels: changes[name](pixels.float().clamp(0, 1)), per_row=name == "occlusion")
