"""Tensors inside batches, arguments and outputs, each known by a dotted path.

Pytree and ``apply_to_collection`` would do if they gave paths into dataclasses, ``BatchEncoding`` and graphs.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    else:
        for key, child in children_of(value).items():
            yield from tensors_in(child, _joined(path, key))


def map_tensors(value: Any, change: Callable[[str, Tensor], Any], path: str = "") -> Any:
    """``value`` with each tensor changed, in new containers: a model may write into the ones it is given."""
    if isinstance(value, Tensor):
        return change(path, value)
    children = {key: map_tensors(child, change, _joined(path, key)) for key, child in children_of(value).items()}
    return rebuilt(value, children) if children or type(value) in (list, dict) else value


def replaced_at(value: Any, wanted: str, tensor: Tensor, path: str = "") -> Any:
    """``value`` with ``tensor`` at the path ``wanted``. Only the containers on the way to it are new."""
    if isinstance(value, Tensor):
        return tensor if path == wanted else value
    if path and not wanted.startswith(f"{path}."):
        return value
    children = {
        key: replaced_at(child, wanted, tensor, _joined(path, key)) for key, child in children_of(value).items()
    }
    return rebuilt(value, children) if children else value


def copy_back(copied: Any, original: Any, replacement: Tensor) -> None:
    """Hand on to ``original`` what was stored in the mappings of its copy, which ``replaced_at`` made."""
    if copied is original:
        return
    before, takes_items = children_of(original), isinstance(original, MutableMapping) or is_graph(original)
    for key, child in children_of(copied).items():
        if key in before and any(tensor is replacement for _, tensor in tensors_in(child)):
            copy_back(child, before[key], replacement)
        elif takes_items and before.get(key) is not child:
            original[key] = child


def opaque_in(value: Any) -> Iterator[Any]:
    """The objects in ``value`` that may hold tensors and state in their attributes, where paths do not lead."""
    for child in (children := children_of(value)).values():
        yield from opaque_in(child)
    if not children and not isinstance(value, Tensor) and hasattr(value, "__dict__"):
        yield value


def rebuilt(value: Any, children: dict[Any, Any]) -> Any:
    if isinstance(value, tuple | list):
        return value._make(children.values()) if hasattr(value, "_make") else type(value)(children.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return children
    result = copy.copy(value)
    for key, child in children.items():
        if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
            object.__setattr__(result, key, child)  # it may be frozen
        else:
            result[key] = child
    return result


def shallow_copy(value: Any) -> Any:
    return map_tensors(value, lambda path, tensor: tensor)


def cloned(value: Any) -> Any:
    """For a step that may change its batch in place."""
    return map_tensors(value, lambda path, tensor: tensor.clone())


def last_name(path: str) -> str:
    return path.rpartition(".")[2]


def is_graph(value: Any) -> bool:
    graphs = sys.modules.get("torch_geometric.data")
    return graphs is not None and isinstance(value, graphs.Data)


def children_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.to_dict() if is_graph(value) else {}


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)
