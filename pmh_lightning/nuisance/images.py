"""Ready-made nuisances for images. Each image of a batch gets an amount of its own."""

import math
from collections.abc import Callable, Sequence
from numbers import Real

import torch
from torch import Tensor

from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.nuisance import corruptions
from pmh_lightning.nuisance.transform import Transform, are_pixels

#: One amount, or the two ends of the range that an amount is drawn from, evenly.
Amount = float | Sequence[float]


class _Corruption(Transform):
    """Applies each change in turn. A change is given as its function, its amount, and the least and most it may be."""

    def __init__(self, **changes: tuple[Callable[[float, Tensor], Tensor], Amount, float, float]) -> None:
        super().__init__(self._corrupted, per_row=True)
        self._changes = {name: (change, _range(name, *amounts)) for name, (change, *amounts) in changes.items()}  # type: ignore[arg-type]

    def check(self, x: Tensor) -> None:
        name = type(self).__name__
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise PMHError(
                f"{name} needs images of shape (batch, 1 or 3, height, width), but δ is added to a tensor of shape "
                f"{tuple(x.shape)}. Pass the place that holds the images as `inject`."
            )
        if not are_pixels(x):
            raise PMHError(
                f"{name} needs pixels from 0 to 1, but these run from {x.min():.3g} to {x.max():.3g}. Say how they "
                f"were normalised: `InPixels({name}(), mean=mean, std=std)`."
            )
        super().check(x)

    def _corrupted(self, image: Tensor) -> Tensor:
        pixels = start = image.float().clamp(0, 1)
        for change, (low, high) in self._changes.values():
            pixels = change(low + (high - low) * float(torch.rand(())), pixels)
        return image + (pixels - start)  # a value that random erasing has put out of range is not pulled in

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={ends}' for name, (_, ends) in self._changes.items())})"


class Blur(_Corruption):
    """A nuisance that blurs each image with a Gaussian kernel.

    The images must have shape ``(batch, 1 or 3, height, width)`` and pixels from 0 to 1. If they are normalised, put
    the nuisance inside ``InPixels``. Each image gets an amount of its own.

    Args:
        sigma: The standard deviation in pixels, or the range that it is drawn from.

    Raises:
        PMHError: If an amount is out of bounds, or if a range is not ``(lowest, highest)``.

    Example:
        >>> Blur(sigma=(0.5, 2))
        Blur(sigma=(0.5, 2.0))
    """

    def __init__(self, sigma: Amount = (0.3, 2.0)) -> None:
        super().__init__(sigma=(corruptions.gaussian_blur, sigma, 0, math.inf))


class JPEG(_Corruption):
    """A nuisance that compresses each image as a JPEG.

    The images must have shape ``(batch, 1 or 3, height, width)`` and pixels from 0 to 1. If they are normalised, put
    the nuisance inside ``InPixels``. Each image gets an amount of its own.

    It runs on the CPU, so on a GPU each perturbed step waits for the device.

    Args:
        quality: The quality from 1 to 100, or the range that it is drawn from.

    Raises:
        PMHError: If an amount is out of bounds, or if a range is not ``(lowest, highest)``.

    Example:
        >>> JPEG(quality=30)
        JPEG(quality=(30.0, 30.0))
    """

    def __init__(self, quality: Amount = (10, 75)) -> None:
        super().__init__(quality=(corruptions.jpeg, quality, 1, 100))


class Lighting(_Corruption):
    """A nuisance that changes the brightness, contrast and gamma of each image.

    The images must have shape ``(batch, 1 or 3, height, width)`` and pixels from 0 to 1. If they are normalised, put
    the nuisance inside ``InPixels``. Each image gets an amount of its own.

    Args:
        brightness: The factor that the pixels are multiplied by, or the range that it is drawn from.
        contrast: The factor for the pixels' distance from the image's mean grey, or the range that it is drawn from.
        gamma: The power that the pixels are raised to, or the range that it is drawn from.

    Raises:
        PMHError: If an amount is out of bounds, or if a range is not ``(lowest, highest)``.

    Example:
        >>> Lighting(brightness=2, contrast=1, gamma=1).sample(torch.full((1, 1, 1, 2), 0.25))
        tensor([[[[0.2500, 0.2500]]]])
    """

    def __init__(
        self, brightness: Amount = (0.6, 1.4), contrast: Amount = (0.6, 1.4), gamma: Amount = (0.8, 1.25)
    ) -> None:
        super().__init__(
            brightness=(corruptions.brightness, brightness, 0, math.inf),
            contrast=(corruptions.contrast, contrast, 0, math.inf),
            gamma=(corruptions.gamma, gamma, 0, math.inf),
        )


class Noise(_Corruption):
    """A nuisance that adds sensor noise to each image.

    The images must have shape ``(batch, 1 or 3, height, width)`` and pixels from 0 to 1. If they are normalised, put
    the nuisance inside ``InPixels``. Each image gets an amount of its own.

    Unlike ``Isotropic``, its strength differs from image to image, and the pixels stay between 0 and 1.

    Args:
        sigma: The standard deviation of the Gaussian noise on each pixel, or the range that it is drawn from.

    Raises:
        PMHError: If an amount is out of bounds, or if a range is not ``(lowest, highest)``.

    Example:
        >>> Noise(sigma=(0, 0.2))
        Noise(sigma=(0.0, 0.2))
    """

    def __init__(self, sigma: Amount = (0.02, 0.15)) -> None:
        super().__init__(sigma=(corruptions.noise, sigma, 0, math.inf))


class Occlusion(_Corruption):
    """A nuisance that hides a random part of each image behind a black rectangle.

    The images must have shape ``(batch, 1 or 3, height, width)`` and pixels from 0 to 1. If they are normalised, put
    the nuisance inside ``InPixels``. Each image gets an amount of its own.

    Args:
        area: The share of the image that is hidden, or the range that it is drawn from.

    Raises:
        PMHError: If an amount is out of bounds, or if a range is not ``(lowest, highest)``.

    Example:
        >>> Occlusion(area=0.25).sample(torch.ones(1, 1, 4, 4)).sum()
        tensor(-4.)
    """

    def __init__(self, area: Amount = (0.05, 0.3)) -> None:
        super().__init__(area=(corruptions.occlusion, area, 0, 1))


def _range(name: str, amount: Amount, least: float, most: float) -> tuple[float, float]:
    ends = [amount] * 2 if isinstance(amount, Real | str) else list(amount)  # type: ignore[arg-type]
    for end in ends:
        require_number(name, end, at_most=most)
    if len(ends) != 2 or not least <= ends[0] <= ends[1]:  # type: ignore[operator]
        raise PMHError(
            f"`{name}`: got {amount!r}. Give one number or a range (lowest, highest), with no value below {least:g}."
        )
    return float(ends[0]), float(ends[1])
