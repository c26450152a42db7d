"""Nuisances as plain data, for checkpoints, and as versioned safetensors files."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialised
from torch import Tensor

from pmh_lightning._batches.nested import map_tensors, tensors_in
from pmh_lightning._core.stored import format_of, write_whole
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance.base import Nuisance
from pmh_lightning.nuisance.isotropic import Isotropic
from pmh_lightning.nuisance.per_position import PerPosition
from pmh_lightning.nuisance.pixels import InPixels
from pmh_lightning.nuisance.placed import AtTokens, ByLayer
from pmh_lightning.nuisance.subspace import Evidence, Subspace
from pmh_lightning.nuisance.sum import Sum

_KIND = "pmh-lightning subspace"
_FORMAT = 2
# Each class keeps these arguments under their own names.
_ARGUMENTS: dict[type, tuple[str, ...]] = {
    Isotropic: ("sigma",),
    Subspace: ("basis", "sigma", "eigengap", "evidence"),
    InPixels: ("nuisance", "mean", "std", "clamp"),
    PerPosition: ("nuisance", "dim", "shared"),
    AtTokens: ("nuisance", "tokens"),
    ByLayer: ("nuisances",),
    Sum: ("parts",),
}
_CLASSES = {kind.__name__: kind for kind in (*_ARGUMENTS, Evidence)}


def as_plain(value: Any) -> Any:
    """A nuisance as dicts, lists, numbers and tensors, which load with ``weights_only=True``."""
    if isinstance(value, Nuisance):
        if type(value) not in _ARGUMENTS:
            raise PMHError(
                f"{type(value).__name__} is code, so it cannot be saved. Save an estimate of it instead, "
                "such as estimate.from_augmentation gives."
            )
        arguments = {name: getattr(value, name) for name in _ARGUMENTS[type(value)]}
        return {"$class": type(value).__name__} | as_plain(arguments)
    if isinstance(value, Evidence):
        return {"$class": "Evidence"} | asdict(value)
    if isinstance(value, dict):
        return {key: as_plain(item) for key, item in value.items()}
    return [as_plain(item) for item in value] if isinstance(value, list | tuple) else value


def from_plain(value: Any) -> Any:
    if isinstance(value, list):
        return [from_plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    items = {key: from_plain(item) for key, item in value.items() if key != "$class"}
    return _CLASSES[value["$class"]](**items) if "$class" in value else items


def save(nuisance: Nuisance, path: Path) -> None:
    plain = as_plain(nuisance)
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors_in(plain)}
    tree = map_tensors(plain, lambda name, tensor: {"$tensor": name})
    metadata = {"kind": _KIND, "format": str(_FORMAT), "nuisance": json.dumps(tree)}
    write_whole(path, serialised(tensors, metadata))


def load(path: Path) -> Nuisance:
    advice = "Give a file that a nuisance's save wrote."
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if format_of(path, metadata, "nuisance", _KIND, _FORMAT, advice) == 1:
                eigengap = float(metadata["eigengap"]) if "eigengap" in metadata else None
                return Subspace(file.get_tensor("basis"), file.get_tensor("sigma"), eigengap=eigengap)

            def with_tensor(item: dict[str, Any]) -> Tensor | dict[str, Any]:
                return file.get_tensor(item["$tensor"]) if "$tensor" in item else item

            return from_plain(json.loads(metadata["nuisance"], object_hook=with_tensor))
    except (SafetensorError, OSError, KeyError, json.JSONDecodeError) as error:
        raise PMHError(f"{path} cannot be read ({error}). {advice}") from error
