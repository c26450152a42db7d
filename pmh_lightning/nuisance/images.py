"""Ready-made nuisances for images. Each image of a batch gets an amount of its own."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from numbers import Real

import torch
from torch import Generator, Tensor

from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.nuisance import batched
from pmh_lightning.nuisance.base import Nuisance
from pmh_lightning.nuisance.frames import are_pixels, delta_of_frames, require_images

#: One amount, or the two ends of the range that an amount is drawn from, evenly.
Amount = float | Sequence[float]


class _Corruption(Nuisance):
    """Each amount is given with the least and the most that it may be."""

    def __init__(self, **amounts: tuple[Amount, float, float]) -> None:
        self._ranges = {name: _range(name, *amount) for name, amount in amounts.items()}

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        require_images(type(self).__name__, x)
        return delta_of_frames(x, partial(self._delta, generator))

    def check(self, x: Tensor) -> None:
        name = type(self).__name__
        require_images(name, x)
        if x.dtype != torch.uint8 and not are_pixels(x):
            raise PMHError(
                f"{name} needs pixels from 0 to 1, but these run from {x.min():.3g} to {x.max():.3g}. Say how they "
                f"were normalised: `InPixels({name}(), mean=mean, std=std)`."
            )

    @abstractmethod
    def _changed(self, frames: Tensor, amounts: list[Tensor], generator: Generator | None) -> Tensor:
        """The frames after the change, with each sample's own amounts."""

    def _delta(self, generator: Generator | None, frames: Tensor) -> Tensor:
        shape = (len(frames), 1, 1, 1, 1)
        amounts = [frames.new_empty(shape).uniform_(*ends, generator=generator) for ends in self._ranges.values()]
        pixels = frames.clamp(0, 1)  # a value that random erasing has put out of range is not pulled in
        return self._changed(pixels, amounts, generator) - pixels

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={ends}' for name, ends in self._ranges.items())})"


class Blur(_Corruption):
    """A nuisance that blurs each image with a Gaussian kernel.

    It takes images, clips or volumes, as bytes or as pixels from 0 to 1. If they are normalised, put the nuisance
    inside ``InPixels``. Each sample gets an amount of its own, which its frames or slices share.

    Args:
        sigma: The standard deviation in pixels, or the range that it is drawn from.

    Raises:
        PMHError: If an amount is out of bounds, or if a range is not ``(lowest, highest)``.

    Example:
        >>> Blur(sigma=(0.5, 2))
        Blur(sigma=(0.5, 2.0))
    """

    def __init__(self, sigma: Amount = (0.3, 2.0)) -> None:
        super().__init__(sigma=(sigma, 0, math.inf))

    def _changed(self, frames: Tensor, amounts: list[Tensor], generator: Generator | None) -> Tensor:
        return batched.blurred(frames, amounts[0], largest_sigma=self._ranges["sigma"][1])


class JPEG(_Corruption):
    """A nuisance that compresses each image as a JPEG.

    It takes images, clips or volumes, as bytes or as pixels from 0 to 1. If they are normalised, put the nuisance
    inside ``InPixels``. Each sample gets an amount of its own, which its frames or slices share.

    It computes the lossy steps of JPEG on the images' own device, and encodes no file.

    Args:
        quality: The quality from 1 to 100, or the range that it is drawn from.

    Raises:
        PMHError: If an amount is out of bounds, or if a range is not ``(lowest, highest)``.

    Example:
        >>> JPEG(quality=30)
        JPEG(quality=(30.0, 30.0))
    """

    def __init__(self, quality: Amount = (10, 75)) -> None:
        super().__init__(quality=(quality, 1, 100))

    def _changed(self, frames: Tensor, amounts: list[Tensor], generator: Generator | None) -> Tensor:
        return batched.compressed(frames, *amounts)


class Lighting(_Corruption):
    """A nuisance that changes the brightness, contrast and gamma of each image.

    It takes images, clips or volumes, as bytes or as pixels from 0 to 1. If they are normalised, put the nuisance
    inside ``InPixels``. Each sample gets an amount of its own, which its frames or slices share.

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
            brightness=(brightness, 0, math.inf),
            contrast=(contrast, 0, math.inf),
            gamma=(gamma, 0, math.inf),
        )

    def _changed(self, frames: Tensor, amounts: list[Tensor], generator: Generator | None) -> Tensor:
        return batched.relit(frames, *amounts)


class Noise(_Corruption):
    """A nuisance that adds sensor noise to each image.

    It takes images, clips or volumes, as bytes or as pixels from 0 to 1. If they are normalised, put the nuisance
    inside ``InPixels``. Each sample gets an amount of its own, which its frames or slices share.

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
        super().__init__(sigma=(sigma, 0, math.inf))

    def _changed(self, frames: Tensor, amounts: list[Tensor], generator: Generator | None) -> Tensor:
        return frames.addcmul(amounts[0], batched.normal(frames, generator, *frames.shape)).clamp(0, 1)


class Occlusion(_Corruption):
    """A nuisance that hides a random part of each image behind a black rectangle.

    It takes images, clips or volumes, as bytes or as pixels from 0 to 1. If they are normalised, put the nuisance
    inside ``InPixels``. Each sample gets an amount of its own, which its frames or slices share.

    Args:
        area: The share of the image that is hidden, or the range that it is drawn from.

    Raises:
        PMHError: If an amount is out of bounds, or if a range is not ``(lowest, highest)``.

    Example:
        >>> Occlusion(area=0.25).sample(torch.ones(1, 1, 4, 4)).sum()
        tensor(-4.)
    """

    def __init__(self, area: Amount = (0.05, 0.3)) -> None:
        super().__init__(area=(area, 0, 1))

    def _changed(self, frames: Tensor, amounts: list[Tensor], generator: Generator | None) -> Tensor:
        return batched.occluded(frames, amounts[0], generator)


def _range(name: str, amount: Amount, least: float, most: float) -> tuple[float, float]:
    ends = [amount] * 2 if isinstance(amount, Real | str) else list(amount)  # type: ignore[arg-type]
    for end in ends:
        require_number(name, end, at_most=most)
    if len(ends) != 2 or not least <= ends[0] <= ends[1]:  # type: ignore[operator]
        raise PMHError(
            f"`{name}`: got {amount!r}. Give one number or a range (lowest, highest), with no value below {least:g}."
        )
    return float(ends[0]), float(ends[1])
