"""Pretrained image encoders, by name."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmh_lightning.adapters.pooled import Pooled
from pmh_lightning.errors import PMHError, require_number


class Prepare(nn.Module):
    """From pixels between 0 and 1 to what a pretrained network expects."""

    mean: Tensor
    std: Tensor

    def __init__(self, size: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        shrinks = max(pixels.shape[-2:]) > self.size
        resized = F.interpolate(pixels, (self.size, self.size), mode="bicubic", antialias=shrinks)
        return (resized - self.mean) / self.std


def pretrained(name: str, size: int = 224) -> nn.Module:
    """Load a frozen image encoder that takes pixels from 0 to 1, and resizes and normalises them itself.

    Args:
        name: The name of a Hugging Face model, such as ``facebook/dinov2-small``, or a folder that holds one. For a
            timm model, write ``timm/`` before its name, as in ``timm/resnet18.a1_in1k``.
        size: The side, in pixels, that images are resized to.

    Returns:
        A module in eval mode, from images of shape ``(batch, 3, height, width)`` to features of shape ``(batch,
        features)``.

    Raises:
        PMHError: If the model cannot be loaded, or does not take images of this size.

    Example:
        >>> pretrained("facebook/dinov2-small")(torch.rand(2, 3, 96, 96)).shape  # doctest: +SKIP
        torch.Size([2, 384])
    """
    require_number("size", size, positive=True)
    try:
        network, mean, std = _from_timm(name[5:], size) if name.startswith("timm/") else _from_hugging_face(name)
    except (OSError, RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise PMHError(
            f"`encoder`: {name!r} could not be loaded as an image model ({reason}). Give a Hugging Face name such as "
            "facebook/dinov2-small, a folder that holds such a model, or timm/NAME."
        ) from error
    layers = OrderedDict(prepare=Prepare(size, mean, std), network=Pooled(network))
    encoder = nn.Sequential(layers).eval().requires_grad_(False)
    try:
        encoder(torch.zeros(1, 3, size, size))
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise PMHError(
            f"`size`: {name!r} does not take images of {size} pixels ({error}). Give the size that it was trained at."
        ) from error
    return encoder


def _from_timm(name: str, size: int) -> tuple[nn.Module, Sequence[float], Sequence[float]]:
    import timm

    config = timm.get_pretrained_cfg(name) if ":" not in name else None
    resized = {"img_size": size} if config is not None and config.fixed_input_size else {}
    network: Any = timm.create_model(name, pretrained=True, num_classes=0, **resized)
    return network, network.pretrained_cfg["mean"], network.pretrained_cfg["std"]


def _from_hugging_face(name: str) -> tuple[nn.Module, Sequence[float], Sequence[float]]:
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(name)
    network, loaded = AutoModel.from_pretrained(name, output_loading_info=True)
    if any(key.startswith("pooler.") for key in loaded["missing_keys"]):
        network.pooler = None  # it would have new random weights each time
    return getattr(network, "vision_model", network), processor.image_mean, processor.image_std
