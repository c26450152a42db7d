"""A stage in one safetensors file, whose metadata describes it in JSON."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from pmh_lightning._storage.files import format_of, write_whole
from pmh_lightning._storage.stages import Stage
from pmh_lightning.errors import PMHError

MODEL_FILE = "model.safetensors"

_FORMAT = 1
_KIND = "pmh-model"


def save(stage: Stage, path: Path) -> None:
    write_whole(path, serialised(stage))


def serialised(stage: Stage) -> bytes:
    tensors: dict[str, Tensor] = {}
    metadata = {"kind": _KIND, "format": str(_FORMAT), "model": json.dumps(_described(stage, tensors))}
    return safetensors.torch.save(tensors, metadata)


def load(path: Path) -> Stage:
    advice = "Copy or write it again."
    try:
        with safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        format_of(path, metadata, "model", _KIND, _FORMAT, advice)
        return _built(json.loads(metadata["model"]), tensors)
    except PMHError:
        raise
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise PMHError(f"{path} is not a whole model ({error}). {advice}") from error


def _described(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Its tensors are added to ``tensors``, and named in the description."""
    if isinstance(value, Stage):
        return {"stage": type(value).__name__, "arguments": _described(value.arguments(), tensors)}
    if isinstance(value, Tensor):
        # A copy, since safetensors refuses tensors that share memory, as those of a stage that is used twice do.
        name = str(len(tensors))
        tensors[name] = value.cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": name}
    if isinstance(value, dict):
        return {"mapping": {key: _described(item, tensors) for key, item in value.items()}}
    return [_described(item, tensors) for item in value] if isinstance(value, list | tuple | nn.ModuleList) else value


def _built(description: Any, tensors: dict[str, Tensor]) -> Any:
    match description:
        case {"stage": kind, "arguments": arguments}:
            if kind not in Stage.kinds:
                raise PMHError(f"The model has a stage of the kind {kind!r}, which needs a newer pmh-lightning.")
            return Stage.kinds[kind](**_built(arguments, tensors))
        case {"tensor": name}:
            return tensors[name]
        case {"mapping": items}:
            return {key: _built(item, tensors) for key, item in items.items()}
        case list():
            return [_built(item, tensors) for item in description]
    return description
