"""Tensors inside batches, arguments and outputs, each known by a dotted path.

Pytree and ``apply_to_collection`` would do if they gave paths into dataclasses, ``BatchEncoding``, graphs, and plain
objects such as torchvision's ``ImageList``.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    else:
        for key, child in children_of(value).items():
            yield from tensors_in(child, _joined(path, key))


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The first argument that holds tensors, which is what a layer transforms. The others are states and masks."""
    return next((value for value in (*args, *kwargs.values()) if next(tensors_in(value), None) is not None), None)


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


def copy_back(copied: Any, original: Any, replacements: list[Tensor]) -> None:
    """Hand on to ``original`` what was stored in the mappings and objects of its copy, which ``replaced_at`` made."""
    if copied is original:
        return
    before, takes_items = children_of(original), isinstance(original, MutableMapping) or is_graph(original)
    for key, child in children_of(copied).items():
        is_store = _is_heterogeneous(original) and isinstance(child, Mapping)
        if key in before and (is_store or any(x is new for _, x in tensors_in(child) for new in replacements)):
            copy_back(child, before[key], replacements)
        elif before.get(key) is not child and takes_items:
            original[key] = child
        elif before.get(key) is not child and _is_plain_holder(original):
            vars(original)[key] = child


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
        if _is_heterogeneous(value) and key in (*value.node_types, *value.edge_types):
            result[key].update(child)
        elif isinstance(value, Mapping) or is_graph(value) or _is_heterogeneous(value):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # a dataclass may be frozen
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
    if _is_heterogeneous(value):
        return {**value.stores[0], **dict(value.node_items()), **dict(value.edge_items())}
    return value.to_dict() if is_graph(value) else vars(value) if _is_plain_holder(value) else {}


def _is_heterogeneous(value: Any) -> bool:
    graphs = sys.modules.get("torch_geometric.data")
    return graphs is not None and isinstance(value, graphs.HeteroData)


def _is_plain_holder(value: Any) -> bool:
    """Whether it is an object of some other class with a tensor as an attribute, and holds data and not code."""
    attributes = getattr(value, "__dict__", None)
    if type(attributes) is not dict or isinstance(value, Tensor | nn.Module | ModuleType) or callable(value):
        return False
    return any(isinstance(item, Tensor) and not isinstance(item, nn.Parameter) for item in attributes.values())


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)
