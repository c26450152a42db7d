"""Which tensor of a traced pass was computed from which.

Autograd's graph would not do: it leaves out frozen layers, bytes and token ids, and there is none in validation.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pmh_lightning import _compat
from pmh_lightning._batches.nested import tensors_in

_INDEX_TYPES = (torch.bool, torch.int32, torch.int64)


@dataclass(frozen=True)
class Node:
    """A tensor that depends on the encoder's inputs. Nodes are known by their place in ``Flow.nodes``."""

    operation: str
    parents: tuple[int, ...]
    shape: torch.Size
    is_float: bool


@dataclass
class _Memory:
    """The node of the latest write into a block of memory, and those of the views that were taken of it since."""

    written: int
    views: dict[Any, int] = field(default_factory=dict)


class Flow(_compat.DispatchMode):
    """Follows values from ``inputs`` through every operation. It ends at `detach` and at indices."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()
        #: Each comes after its parents.
        self.nodes: list[Node] = []
        self._dense: WeakKeyDictionary[Any, _Memory] = WeakKeyDictionary()
        self._others = WeakIdKeyDictionary()
        #: Tensors with the values of another but not its gradient, such as a reversed or detached one. Each has the
        #: latest write before it, and its node.
        self._aliases = WeakIdKeyDictionary()
        self.sources = {path: self._write(x, "input", ()) for path, x in inputs.items()}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = operation(*args, **kwargs)
        name = operation.__name__.partition(".")[0]
        if name.endswith("_like") or name.startswith("new_"):  # these take only a shape or a dtype
            return output
        read = [x for _, x in tensors_in(args[:1] if name.endswith("_as") else (args, kwargs))]
        parents = tuple(dict.fromkeys(node for node in map(self.node_of, read) if node is not None))
        if not parents:
            return output
        written = [x for _, x in tensors_in(list(_compat.written_arguments(operation, args, kwargs)))]
        for x in written:
            earlier = self._memory_of(x)
            self._write(x, name, parents if earlier is None else (*parents, earlier.written))
        reads_values = any(self.nodes[parent].is_float for parent in parents)
        for _, x in tensors_in(output):
            memory = self._memory_of(x)
            if memory is not None and _view(x) not in memory.views:
                memory.views[_view(x)] = self._add(x, name, parents)
            elif memory is not None and not any(x is given for given in read):
                is_cut_off = name == "detach" and read[0].requires_grad
                self._aliases[x] = memory.written, None if is_cut_off else self._add(x, name, parents)
            elif memory is None and not (reads_values and x.dtype in _INDEX_TYPES):
                self._write(x, name, parents)
        return output

    def node_of(self, x: Tensor) -> int | None:
        memory = self._memory_of(x)
        if memory is None:
            return None
        written, alias = self._aliases.get(x, (None, None))
        if written == memory.written:
            return alias
        if _view(x) not in memory.views:  # the write went through another view
            memory.views[_view(x)] = self._add(x, "alias", (memory.written,))
        return memory.views[_view(x)]

    def nodes_in(self, value: Any, path: str = "") -> dict[str, int]:
        """The nodes of the tensors in ``value`` that depend on the inputs, by path."""
        found = {name: self.node_of(x) for name, x in tensors_in(value, path)}
        return {name: node for name, node in found.items() if node is not None}

    def ancestors(self, nodes: Iterable[int], stop_at: Collection[int] = ()) -> set[int]:
        """``nodes`` and all that they were computed from, going no further back than ``stop_at``."""
        found: set[int] = set()
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node not in found:
                found.add(node)
                pending.extend(() if node in stop_at else self.nodes[node].parents)
        return found

    def descendants(self, nodes: Iterable[int]) -> set[int]:
        """``nodes`` and all that was computed from them."""
        found = set(nodes)
        for index, node in enumerate(self.nodes):
            if not found.isdisjoint(node.parents):
                found.add(index)
        return found

    def _add(self, x: Tensor, operation: str, parents: tuple[int, ...]) -> int:
        shape = torch.Size([x.size(0)]) if x.is_nested else x.shape
        self.nodes.append(Node(operation, parents, shape, x.is_floating_point() or x.is_complex()))
        return len(self.nodes) - 1

    def _write(self, x: Tensor, operation: str, parents: tuple[int, ...]) -> int:
        node = self._add(x, operation, parents)
        if _is_dense(x):
            self._dense[x.untyped_storage()] = _Memory(node, {_view(x): node})
        else:
            self._others[x] = _Memory(node, {_view(x): node})
        return node

    def _memory_of(self, x: Tensor) -> _Memory | None:
        return self._dense.get(x.untyped_storage()) if _is_dense(x) else self._others.get(x)


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested


def _view(x: Tensor) -> Any:
    return (x.storage_offset(), x.shape, x.stride()) if _is_dense(x) else None
