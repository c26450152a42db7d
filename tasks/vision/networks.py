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


class Normalize(nn.Module):
    """Inside the model, so that the data and the nuisance need not know which statistics its weights expect."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std


def timm_network(name: str, pretrained: bool, argument: str = "model.network", **options: Any) -> Any:
    """``name`` is timm's, or ``local-dir:FOLDER`` for a folder that holds a download from its hub."""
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
    """A timm network behind its own normalisation, and followed by the layers in ``after``."""
    normalize = Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    return nn.Sequential(OrderedDict(normalize=normalize, network=network, **after))
