"""Nuisances as plain data, for checkpoints, and as versioned safetensors files."""

import json
from pathlib import Path
from typing import Any, ClassVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialised
from torch import Tensor

from pmh_lightning._batches.nested import map_tensors, tensors_in
from pmh_lightning._storage.files import format_of, write_whole
from pmh_lightning._storage.migrations.training import first_format_nuisance
from pmh_lightning.errors import PMHError

_KIND = "pmh-lightning subspace"
_FORMAT = 2


class Storable:
    """A class of this package whose ``_stored_arguments``, which it keeps under their own names, rebuild it."""

    _stored_arguments: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_stored_arguments" in vars(cls):
            _CLASSES[cls.__name__] = cls


_CLASSES: dict[str, type[Storable]] = {}


def as_plain(value: Any) -> Any:
    """A nuisance as dicts, lists, numbers and tensors, which load with ``weights_only=True``."""
    if isinstance(value, Storable):
        name = type(value).__name__
        if _CLASSES.get(name) is not type(value):
            raise PMHError(
                f"{name} is code, so it cannot be saved. Save an estimate of it instead, such as the result of "
                "`estimate.from_augmentation`."
            )
        return {"$class": name} | as_plain({argument: getattr(value, argument) for argument in value._stored_arguments})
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


def save(nuisance: Storable, path: Path) -> None:
    plain = as_plain(nuisance)
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors_in(plain)}
    tree = map_tensors(plain, lambda name, tensor: {"$tensor": name})
    metadata = {"kind": _KIND, "format": str(_FORMAT), "nuisance": json.dumps(tree)}
    write_whole(path, serialised(tensors, metadata))


def load(path: Path) -> Any:
    advice = "Give a file that the `save` method of a nuisance wrote."
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if format_of(path, metadata, "nuisance", _KIND, _FORMAT, advice) == 1:
                return from_plain(first_format_nuisance(metadata, file.get_tensor))

            def with_tensor(item: dict[str, Any]) -> Tensor | dict[str, Any]:
                return file.get_tensor(item["$tensor"]) if "$tensor" in item else item

            return from_plain(json.loads(metadata["nuisance"], object_hook=with_tensor))
    except (SafetensorError, OSError, KeyError, json.JSONDecodeError) as error:
        raise PMHError(f"{path} cannot be read ({error}). {advice}") from error
