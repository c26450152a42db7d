"""Finds the state that a model's code can reach, and puts it back as it was.

That is the attributes, parameters and buffers of its modules; the lists, dicts and helper objects that these hold; and
whatever its hooks and its own methods reach through their closures and global names.
"""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from pmh_lightning import _compat
from pmh_lightning._engine.contents import ChangeFinder, Saved, contents_of, refill
from pmh_lightning._engine.layers.sharding import is_flattening_wrapper
from pmh_lightning._engine.patching import is_patch

#: How far a snapshot reaches: the modules' plain attributes; also their tensors and forward hooks; or also their code.
Reach = Literal["attributes", "modules", "code"]

_NUMBERS = (bool, int, float)
_IMMUTABLE = frozenset({*_NUMBERS, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_MODULE_TABLES = _MODULE_INTERNALS - {"training"}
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
        self._saved: list[Saved] = []
        self._seen: set[int] = set()
        for name, root in roots.items():
            self._visit(root, name, 0)
        for container in further:
            self._save(container, "", _DEEPEST)
        self._finder = ChangeFinder(self._saved)

    def changed(self) -> list[Any]:
        """The containers whose contents are not what they were."""
        return [self._saved[index].container for index in self._finder.changed()]

    def restore(self) -> list[tuple[Any, Any]]:
        """Put everything back. Returns each container that had changed, with the contents that were taken out."""
        displaced = []
        for index in self._finder.changed():
            container, contents, *_ = self._saved[index]
            displaced.append((container, contents_of(container)))
            refill(container, contents)
        return displaced

    def renewed(self) -> "Snapshot | None":
        """A snapshot of the present with the same slots, or None unless only numbers and the like have changed."""
        saved, changed = list(self._saved), self._finder.changed()
        for index in changed:
            container, before, name, unwatched = saved[index]
            if not isinstance(container, dict) or container.keys() != before.keys():
                return None
            if not all(new is before[key] or _are_leaves(new, before[key]) for key, new in container.items()):
                return None
            saved[index] = Saved(container, dict(container), name, unwatched)
        new = object.__new__(Snapshot)
        vars(new).update(vars(self), _saved=saved, _finder=self._finder.renewed(saved, changed))
        return new

    def numbers(self) -> dict[str, float]:
        """Each plain number by its name, and the length of each list."""
        found: dict[str, float] = {}
        for container, contents, name, _ in self._saved:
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
        attributes, children = vars(module), _compat.submodule_table(module)
        if is_flattening_wrapper(module):  # its attributes are FSDP's own record of the passes
            self._visit(module.module, name, 0)
            return
        self._save(attributes, name, 0, skipped=_MODULE_INTERNALS, unwatched=_MODULE_TABLES)
        parameters = _compat.parameter_table(module)
        if _compat.has_sharded_parameters(module):  # FSDP swaps them in and out
            self._seen.add(id(parameters))
        if self._reach != "attributes":
            for table in (parameters, _compat.buffer_table(module), *_compat.forward_hook_tables(module), children):
                if isinstance(table, dict):  # TorchScript's are not
                    self._save(table, name, 0, skipped=children if table is children else ())
        for key, child in children.items():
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
        home = str(function.__globals__.get("__name__"))  # a decorator copies __module__ from what it wraps
        if not _is_followed_module(home):
            if not is_patch(function):
                self._visit(getattr(function, "__wrapped__", None), name, depth)
            return
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._visit(cell, f"{variable} in {name}", depth + 1)
        self._visit((function.__defaults__, function.__kwdefaults__), name, depth)
        if _is_users_module(home):
            self._save(function.__globals__, home, depth, skipped=function.__globals__)
            for variable in code.co_names:
                if isinstance(value := function.__globals__.get(variable), Tensor):
                    self.slots.append(Slot(function.__globals__, variable, value, variable))
                self._visit(value, variable, depth + 1)

    def _save(self, container: Any, name: str, depth: int, skipped: Any = (), unwatched: Any = ()) -> None:
        if id(container) in self._seen or (isinstance(container, dict | set) and len(container) > _MOST_ITEMS):
            return
        self._seen.add(id(container))
        contents = contents_of(container)
        self._saved.append(Saved(container, contents, name, unwatched))
        for key, item in _items(contents):
            if type(item) in _IMMUTABLE or key in skipped:
                continue
            if isinstance(item, Tensor):
                self.slots.append(Slot(container, key, item, _joined(name, key)))
            else:
                self._visit(item, _joined(name, key), depth + 1)


def is_plain(tensor: Tensor) -> bool:
    """Whether it has one block of memory and a version, by which a change to it can be seen."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_inference()


def _are_leaves(*values: Any) -> bool:
    """Whether a snapshot would look no further, as at numbers and at our own patches."""
    return all(type(value) in _IMMUTABLE or is_patch(value) for value in values)


def _items(contents: Any) -> Iterable[tuple[Any, Any]]:
    return contents.items() if isinstance(contents, dict) else enumerate(contents[:_MOST_ITEMS])


def _joined(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _is_followed(kind: Any) -> bool:
    return kind is SimpleNamespace or _is_followed_module(str(kind.__module__))


def _is_followed_module(name: str) -> bool:
    return name.partition(".")[0] not in _NOT_FOLLOWED


def _is_users(definition: Any) -> bool:
    """The global names and class attributes of an installed library are its own affair."""
    return _is_followed(definition) and _is_users_module(str(definition.__module__))


@cache
def _is_users_module(name: str) -> bool:
    return "-packages" not in (getattr(sys.modules.get(name), "__file__", None) or "") and name != "types"
