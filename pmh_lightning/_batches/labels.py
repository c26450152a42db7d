from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from pmh_lightning._batches.nested import is_graph, last_name, tensors_in
from pmh_lightning.errors import PMHError, choices_hint

Labels = str | int | Callable[[Any], Tensor]

_NAMES = ("y", "label", "labels", "target", "targets")


def find_inputs(batch: Any) -> tuple[str, Tensor] | None:
    """The path and the tensor of the batch's inputs. In a mapping, labels and row numbers may come before them."""
    tensors = dict(tensors_in(batch))
    if is_graph(batch) and "x" in tensors:
        return "x", tensors["x"]
    unlikely = (*_NAMES, "edge_index")
    return min(tensors.items(), key=lambda item: (last_name(item[0]) in unlikely, item[1].ndim < 2), default=None)


def find_labels(batch: Any, given: Labels | None = None, argument: str = "labels") -> Tensor | None:
    """The batch's targets: those that the user points to, or a tensor with a usual name, or a pair's second item."""
    if callable(given):
        return given(batch)
    tensors = dict(tensors_in(batch))
    if given is not None:
        if str(given) not in tensors:
            raise PMHError(f"`{argument}`: the batch holds no tensor {given!r}. {choices_hint(given, tensors)}")
        return tensors[str(given)]
    named = next((tensor for path, tensor in tensors.items() if last_name(path) in _NAMES), None)
    return named if named is not None or isinstance(batch, Mapping) else tensors.get(str(count_inputs(batch)))


def count_inputs(batch: Any) -> int:
    """How many items of a tuple come before its labels: one, but for token ids that are followed by their masks."""
    tensors, count = dict(tensors_in(batch)), 1
    if (ids := tensors.get("0")) is None or ids.ndim != 2 or ids.is_floating_point():
        return count
    while (mask := tensors.get(str(count))) is not None and str(count + 1) in tensors:
        if mask.shape != ids.shape or not ((mask == 0) | (mask == 1)).all():
            break
        count += 1
    return count
