"""A model's weights, from a file."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from pmh_lightning._compat import uncompiled_name
from pmh_lightning.errors import PMHError


def weights_for(model: nn.Module, path: Path, argument: str) -> dict[str, Tensor]:
    """A prefix that all keys share, as a LightningModule gives those of the network inside it, is dropped."""
    try:
        content = (
            load_file(path) if path.suffix.lower() == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
        weights = {uncompiled_name(name): value for name, value in dict(content.get("state_dict", content)).items()}
    except Exception as error:  # a file of another kind can fail in any way
        problem = f"holds no weights that load with `weights_only=True` ({type(error).__name__})"
        raise PMHError(
            f"`{argument}`: {path} {problem if path.exists() else 'does not exist'}. Give a .ckpt, .pt or "
            ".safetensors file."
        ) from None
    own = {uncompiled_name(name): value for name, value in model.state_dict().items()}
    first = next(iter(own), "")
    for prefix in sorted((name.removesuffix(first) for name in weights if name.endswith(first)), key=len):
        if all(
            getattr(weights.get(prefix + name), "shape", None) == getattr(x, "shape", None) for name, x in own.items()
        ):
            if not prefix and weights.keys() - own.keys():
                break
            return {name: weights[prefix + uncompiled_name(name)] for name in model.state_dict()}
    misfits = [
        name
        for name in {**own, **weights}
        if getattr(weights.get(name), "shape", 0) != getattr(own.get(name), "shape", 0)
    ]
    raise PMHError(
        f"`{argument}`: {path} does not fit the model, first at {misfits[:1]}. Build the model as it was trained."
    )
