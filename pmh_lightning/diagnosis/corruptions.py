"""Common corruptions at five severities, for pixels from 0 to 1."""

import math

from torch import Tensor

from pmh_lightning.nuisance import Nuisance, Transform, corruptions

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
    amount = CORRUPTIONS[name][severity - 1]

    def corrupted(pixels: Tensor) -> Tensor:
        pixels = pixels.float().clamp(0, 1)
        if name == "blur":
            return corruptions.gaussian_blur(amount * math.sqrt(min(pixels.shape[-2:]) / 224), pixels)
        return getattr(corruptions, name)(amount, pixels)

    return Transform(corrupted, per_row=name == "occlusion")
