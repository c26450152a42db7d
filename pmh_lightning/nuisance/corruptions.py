"""Changes to pixels ``(..., channels, height, width)`` that run from 0 to 1, each by a given amount.

The diagnosis and the tasks shift their test images with these. Random ones draw from the global generator.
"""

import math
from typing import Any

import torch
from torch import Tensor

__all__ = ["brightness", "contrast", "gamma", "noise", "occlusion", "rotation", "saturation"]


def noise(sigma: float, pixels: Tensor) -> Tensor:
    """Add Gaussian noise to each pixel.

    Args:
        sigma: The standard deviation of the noise.
        pixels: The images, with values from 0 to 1.

    Returns:
        The changed images.

    Example:
        >>> noise(0.1, torch.zeros(1, 2, 2)).shape
        torch.Size([1, 2, 2])
    """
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
    """Make images darker or brighter.

    Args:
        factor: The number that the pixels are multiplied by.
        pixels: The images, with values from 0 to 1.

    Returns:
        The changed images.

    Example:
        >>> brightness(0.5, torch.ones(1, 1, 1))
        tensor([[[0.5000]]])
    """
    return _transforms().functional.adjust_brightness(pixels, factor)


def contrast(factor: float, pixels: Tensor) -> Tensor:
    """Change the contrast of images.

    Args:
        factor: The new contrast, where 0 gives plain grey and 1 the image itself.
        pixels: The images, with values from 0 to 1.

    Returns:
        The changed images.

    Example:
        >>> contrast(0, torch.tensor([[[0.0, 1.0]]]))
        tensor([[[0.5000, 0.5000]]])
    """
    return _transforms().functional.adjust_contrast(pixels, factor)


def saturation(factor: float, pixels: Tensor) -> Tensor:
    """Change how vivid the colours are.

    Args:
        factor: The new saturation, where 0 gives greys and 1 the image itself.
        pixels: The images, with values from 0 to 1.

    Returns:
        The changed images.

    Example:
        >>> saturation(0, torch.rand(3, 1, 1)).unique().numel()
        1
    """
    return _transforms().functional.adjust_saturation(pixels, factor)


def gamma(power: float, pixels: Tensor) -> Tensor:
    """Bend the curve of brightness.

    Args:
        power: The power that each pixel is raised to.
        pixels: The images, with values from 0 to 1.

    Returns:
        The changed images.

    Example:
        >>> gamma(2, torch.full((1, 1, 1), 0.5))
        tensor([[[0.2500]]])
    """
    return _transforms().functional.adjust_gamma(pixels, power)


def occlusion(area: float, pixels: Tensor) -> Tensor:
    """Hide a random rectangle of the image's own proportions in black.

    Args:
        area: The share of the image that is hidden.
        pixels: The images, with values from 0 to 1.

    Returns:
        The changed images.

    Example:
        >>> occlusion(0.25, torch.ones(1, 4, 4)).mean()
        tensor(0.7500)
    """
    height, width = (round(side * math.sqrt(area)) for side in pixels.shape[-2:])
    top = int(torch.randint(pixels.shape[-2] - height + 1, ()))
    left = int(torch.randint(pixels.shape[-1] - width + 1, ()))
    return _transforms().functional.erase(pixels, top, left, height, width, pixels.new_zeros(1))


def rotation(degrees: float, pixels: Tensor) -> Tensor:
    """Turn images about their middle.

    Args:
        degrees: The angle to turn by, anticlockwise.
        pixels: The images, with values from 0 to 1.

    Returns:
        The changed images.

    Example:
        >>> rotation(10, torch.ones(1, 4, 4)).shape
        torch.Size([1, 4, 4])
    """
    return _transforms().functional.rotate(pixels, degrees, _transforms().InterpolationMode.BILINEAR)


def _transforms() -> Any:
    from torchvision.transforms import v2  # an extra

    return v2
