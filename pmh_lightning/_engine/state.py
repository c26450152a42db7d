"""Finds the state that a model's code can reach, and puts it back as it was.

That is the attributes, parameters and buffers of its modules; the lists, dicts and helper objects that these hold; and
whatever its hooks and its own methods reach through their closures and global names.
"""

import operator
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from pmh_lightning import _compat

#: How far a snapshot reaches: the modules' plain attributes; also their tensors and forward hooks; or also their code.
Reach = Literal["attributes", "modules", "code"]

_NUMBERS = (bool, int, float)
_IMMUTABLE = frozenset({*_NUMBERS, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
#: Trainers, loggers, files and threads have lives of their own, which must not be wound back.
_NOT_FOLLOWED = sys.stdlib_module_names - {"__main__"} | {
    "torch",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "pmh_lightning",
}
#: A larger container is a vocabulary or a data set, and looking through it would slow every step.
_MOST_ITEMS = 4096
_DEEPEST = 8


class Slot(NamedTuple):
    """A tensor, and where it is held."""

    container: Any
    key: Any
    tensor: Tensor
    name: str


class Snapshot:
    """The contents of every container that ``roots`` reach. The values inside tensors are not copied."""

    def __init__(self, roots: Mapping[str, Any], reach: Reach, further: Iterable[Any] = ()) -> None:
        self.slots: list[Slot] = []
        #: Whether an iterator or an open file was met, whose use could not be undone.
        self.has_stream = False
        self._reach = reach
        self._saved: list[tuple[Any, Any, str]] = []
        self._seen: set[int] = set()
        for name, root in roots.items():
            self._visit(root, name, 0)
        for container in further:
            self._save(container, "", _DEEPEST)

    def changed(self) -> list[Any]:
        """The containers whose contents are not what they were."""
        return [container for container, contents, _ in self._saved if not _holds(container, contents)]

    def restore(self) -> list[tuple[Any, Any]]:
        """Put everything back. Returns each container that had changed, with the contents that were taken out."""
        displaced = []
        for container, contents, _ in self._saved:
            if not _holds(container, contents):
                displaced.append((container, _contents(container)))
                refill(container, contents)
        return displaced

    def numbers(self) -> dict[str, float]:
        """Each plain number by its name, and the length of each list."""
        found: dict[str, float] = {}
        for container, contents, name in self._saved:
            if isinstance(container, list | deque | set):
                found[f"the length of {name}"] = len(contents)
            found |= {_joined(name, key): item for key, item in _items(contents) if type(item) in _NUMBERS}
        return found

    def _visit(self, value: Any, name: str, depth: int) -> None:
        if type(value) in _IMMUTABLE or id(value) in self._seen or depth > _DEEPEST:
            return
        if isinstance(value, nn.Module):
            self._visit_module(value, name)
        elif isinstance(value, dict | list | set | deque | CellType):
            self._save(value, name, depth)
        elif isinstance(value, tuple):
            for index, item in enumerate(value[:_MOST_ITEMS]):
                if type(item) not in _IMMUTABLE:
                    self._visit(item, f"{name}.{index}", depth + 1)
        elif isinstance(value, FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, MethodType | partial):
            parts = (
                (value.func, value.args, value.keywords)
                if isinstance(value, partial)
                else (value.__self__, value.__func__)
            )
            self._visit(parts, name, depth)
        elif isinstance(value, Iterator):
            self.has_stream = True
        elif _is_followed(type(value)) and hasattr(value, "__dict__"):
            self._seen.add(id(value))
            self._save(vars(value), name, depth)
            self._visit_class(type(value))

    def _visit_module(self, module: nn.Module, name: str) -> None:
        """Written out, since a module has a dozen empty dicts that nothing but a whole step could change."""
        self._seen.add(id(module))
        attributes = vars(module)
        self._save(attributes, name, 0, skipped=_MODULE_INTERNALS)
        if self._reach != "attributes":
            tables = _compat.parameter_table(module), _compat.buffer_table(module), *_compat.forward_hook_tables(module)
            for table in tables:
                if table and isinstance(table, dict):  # TorchScript's are not
                    self._save(table, name, 0)
        for key, child in _compat.submodule_table(module).items():
            self._visit(child, _joined(name, key), 0)
        if self._reach == "code":
            for key in sorted(_MODULE_INTERNALS):
                self._visit(attributes.get(key), name, 0)
            self._visit_class(type(module))

    def _visit_class(self, kind: type) -> None:
        if self._reach == "code":
            for base in filter(_is_users, kind.__mro__):
                self._save(base, base.__name__, 1)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        self._seen.add(id(function))
        code, name = function.__code__, function.__qualname__
        if not _is_followed(function):
            return
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._visit(cell, f"{variable} in {name}", depth + 1)
        self._visit((function.__defaults__, function.__kwdefaults__), name, depth)
        if _is_users(function):
            self._save(function.__globals__, function.__module__, depth, skipped=function.__globals__)
            for variable in code.co_names:
                if isinstance(value := function.__globals__.get(variable), Tensor):
                    self.slots.append(Slot(function.__globals__, variable, value, variable))
                self._visit(value, variable, depth + 1)

    def _save(self, container: Any, name: str, depth: int, skipped: Any = ()) -> None:
        if id(container) in self._seen or (isinstance(container, dict | set) and len(container) > _MOST_ITEMS):
            return
        self._seen.add(id(container))
        contents = _contents(container)
        self._saved.append((container, contents, name))
        for key, item in _items(contents):
            if type(item) in _IMMUTABLE or key in skipped:
                continue
            if isinstance(item, Tensor):
                self.slots.append(Slot(container, key, item, _joined(name, key)))
            else:
                self._visit(item, _joined(name, key), depth + 1)


def refill(container: Any, contents: Any) -> None:
    """Give a container the ``contents`` that were once copied out of it."""
    if isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            container[key] = value
    elif isinstance(container, type):
        for key in vars(container).keys() - contents.keys():
            delattr(container, key)
        for key, value in contents.items():
            if vars(container).get(key, contents) is not value:
                setattr(container, key, value)
    elif isinstance(container, CellType):
        if contents:
            container.cell_contents = contents[0]
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def is_plain(tensor: Tensor) -> bool:
    """Whether it has one block of memory and a version, by which a change to it can be seen."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_inference()


def _contents(container: Any) -> Any:
    if isinstance(container, dict | type):
        return dict(container if isinstance(container, dict) else vars(container))
    if isinstance(container, CellType):
        return [] if container == CellType() else [container.cell_contents]
    return list(container)


def _holds(container: Any, contents: Any) -> bool:
    now = container if isinstance(container, dict | list) else _contents(container)
    if len(now) != len(contents):
        return False
    if isinstance(now, dict):
        return all(map(operator.is_, now.values(), contents.values())) and now.keys() == contents.keys()
    return all(map(operator.is_, now, contents))


def _items(contents: Any) -> Iterable[tuple[Any, Any]]:
    return contents.items() if isinstance(contents, dict) else enumerate(contents[:_MOST_ITEMS])


def _joined(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _is_followed(kind: Any) -> bool:
    return kind is SimpleNamespace or str(kind.__module__).partition(".")[0] not in _NOT_FOLLOWED


def _is_users(definition: Any) -> bool:
    """The global names and class attributes of an installed library are its own affair."""
    return _is_followed(definition) and _is_users_module(str(definition.__module__))


@cache
def _is_users_module(name: str) -> bool:
    return "-packages" not in (getattr(sys.modules.get(name), "__file__", None) or "") and name != "types"
