"""Pretrained networks that take pixels from 0 to 1."""

import json
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from pmh_lightning.errors import PMHError, choices_hint

__all__ = ["Normalize", "on_pixels", "timm_network"]


class Normalize(nn.Module):
    """A layer that normalises pixels, so that the data and the nuisance need not know what a network expects.

    Args:
        mean: The mean that is subtracted from each channel.
        std: The standard deviation that each channel is divided by.

    Example:
        >>> Normalize([0.5], [0.25])(torch.ones(1, 1, 1, 1))
        tensor([[[[2.]]]])
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalise a batch of images.

        Args:
            pixels: The images, of shape ``(batch, channels, height, width)``.

        Returns:
            The normalised images.
        """
        return (pixels - self.mean) / self.std


def timm_network(name: str, pretrained: bool, argument: str = "model.network", **options: Any) -> Any:
    """Make a network of timm's, or say plainly why that failed.

    Args:
        name: The name that timm gives it, or ``local-dir:FOLDER`` for a folder that holds a download from its hub.
        pretrained: Whether to load its published weights.
        argument: The option that gave the name, for a message.
        **options: Further arguments of ``timm.create_model``.

    Returns:
        The network.

    Raises:
        PMHError: If the name is not known, or if the weights cannot be had.

    Example:
        >>> timm_network("test_resnet", pretrained=False, num_classes=3).num_classes
        3
    """
    if ":" not in name and not timm.is_model(name):
        raise PMHError(f"`{argument}`: timm has no {name!r}. {choices_hint(name, timm.list_models())}")
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except (OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        untrained = ", or start from random weights with `--model.pretrained false`" if "model." in argument else ""
        raise PMHError(
            f"`{argument}`: {name!r} could not be loaded ({reason}). Give a local copy as `--{argument} "
            f"local-dir:FOLDER`{untrained}."
        ) from error


def timm_recipe(name: str) -> tuple[str, dict[str, Any]]:
    """The architecture and the options from which timm builds the network ``name`` without its folder or its hub."""
    origin, place = timm.models.parse_model_name(name)
    if origin is None:
        return name, {}
    config = Path(place, "config.json") if origin == "local-dir" else Path(hf_hub_download(place, "config.json"))
    content = json.loads(config.read_bytes())
    return content["architecture"], content.get("model_args", {})


def on_pixels(network: Any, **after: nn.Module) -> nn.Sequential:
    """Put a timm network behind its own normalisation, so that it takes pixels from 0 to 1.

    Args:
        network: The network, as ``timm_network`` gives it.
        **after: The layers that follow it, by name.

    Returns:
        The layers ``normalize`` and ``network``, and then the others.

    Example:
        >>> list(dict(on_pixels(timm_network("test_resnet", pretrained=False)).named_children()))
        ['normalize', 'network']
    """
    normalize = Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    return nn.Sequential(OrderedDict(normalize=normalize, network=network, **after))
