"""Any encoder as a module that gives one vector a row."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmh_lightning.errors import PMHError, require_number

#: The entries of a Hugging Face output that hold features, the most finished first.
_OUTPUTS = ("image_embeds", "text_embeds", "pooler_output", "last_hidden_state", "logits")


class Pooled(nn.Module):
    """Gives ``(rows, features)``: the mean over a feature map's positions, or over the tokens that are not padding."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        if not isinstance(encoder, nn.Module):
            raise PMHError(f"encoder: got {type(encoder).__name__}. Give an nn.Module, such as pretrained(name).")
        self.encoder = encoder

    def forward(self, inputs: Any) -> Tensor:
        is_named = isinstance(inputs, Mapping)
        features = _features_in(self.encoder(**inputs) if is_named else self.encoder(inputs))
        if features.ndim == 2:
            return features
        if features.ndim > 3:
            return features.flatten(2).mean(dim=2)
        mask = inputs.get("attention_mask") if is_named else None
        if mask is None or mask.shape != features.shape[:2]:
            return features.mean(dim=1)
        return (features * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)


def _features_in(output: Any) -> Tensor:
    found = output
    if isinstance(output, Mapping):
        found = next((output[name] for name in _OUTPUTS if output.get(name) is not None), None)
    if not isinstance(found, Tensor) or found.ndim < 2:
        what = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(output).__name__}"
        raise PMHError(f"encoder: it gave {what}. Wrap it in a module that returns a tensor (rows, features).")
    return found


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
    """An image encoder that takes pixels from 0 to 1, and resizes and normalises them itself.

    Args:
        name: A Hugging Face model or a folder that holds one, such as ``facebook/dinov2-small``; or ``timm/`` and
            timm's name, such as ``timm/resnet18.a1_in1k``.
        size: The side, in pixels, that images are resized to.
    """
    require_number("size", size, positive=True)
    try:
        network, mean, std = _from_timm(name[5:], size) if name.startswith("timm/") else _from_hugging_face(name)
    except (OSError, RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise PMHError(
            f"encoder: {name!r} could not be loaded as an image model ({reason}). Give a Hugging Face name such as "
            "facebook/dinov2-small, a folder that holds such a model, or timm/NAME."
        ) from error
    layers = OrderedDict(prepare=Prepare(size, mean, std), network=Pooled(network))
    encoder = nn.Sequential(layers).eval().requires_grad_(False)
    try:
        encoder(torch.zeros(1, 3, size, size))
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise PMHError(f"size: {name!r} does not take images of {size} pixels ({error}). Give its own size.") from error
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
