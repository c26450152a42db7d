"""An encoder's features on disk, a file for each batch.

A file is named for the very inputs that the encoder was given, after augmentation. So other data, another
augmentation or another seed cannot meet it, even if the change is inside a lambda.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from pmh_lightning._storage.files import write_whole
from pmh_lightning.adapters.digest import digest

DEFAULT_CACHE = "~/.cache/pmh-lightning/features"

_FORMAT = "1"
#: Another device or number of threads rounds differently.
_ROUNDING = 1e-3


class FeatureCache:
    def __init__(self, folder: Path | None, encoder: nn.Module) -> None:
        self._folder = None if folder is None else folder / _identity(encoder)

    def fetch(self, key: str, witness: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        """The stored features, or else those of ``compute``, which are stored.

        ``witness`` is what the encoder gives now for a few samples. A file that was written with another is stale: the
        encoder's code has changed, which no digest of its weights shows.
        """
        if self._folder is None:
            return compute()
        path = self._folder / f"{key}.safetensors"
        features = _read(path, witness)
        if features is None:
            features = compute()
            tensors = {"features": features.contiguous(), "witness": witness.contiguous()}
            write_whole(path, save(tensors, _metadata(path, features)))
        return features


def _identity(encoder: nn.Module) -> str:
    settings = [
        (name, type(module).__name__, sorted(item for item in vars(module).items() if _is_setting(*item)))
        for name, module in encoder.named_modules()
    ]
    return digest([*encoder.named_parameters(), *encoder.named_buffers()], repr(settings))


def _is_setting(name: str, value: object) -> bool:
    values = value if isinstance(value, tuple | list) else [value]
    return name != "training" and all(isinstance(item, int | float | str) for item in values)


def _metadata(path: Path, features: Tensor) -> dict[str, str]:
    return {"format": _FORMAT, "digest": digest([(path.stem, features)])}


def _read(path: Path, witness: Tensor) -> Tensor | None:
    try:
        with safe_open(path, framework="pt") as file:
            features, then = file.get_tensor("features").clone(), file.get_tensor("witness")
            is_whole = file.metadata() == _metadata(path, features)
    except (SafetensorError, OSError):
        return None
    is_current = then.shape == witness.shape and torch.dist(then, witness) <= _ROUNDING * witness.norm()
    return features if is_whole and is_current else None
