import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._batches.nested import is_graph, last_name, tensors_in
from pmh_lightning.errors import PMHError, choices_hint

Labels = str | int | Callable[[Any], Tensor]

_NAMES = ("y", "label", "labels", "target", "targets")
_LABEL_NAMES = re.compile(r"(.*_)?(y|labels?|targets?|annotations?|b?boxes|keypoints)|gt(_.*)?|y_.*")
#: A box has four, and perhaps its class.
_MOST_COORDINATES = 5
#: Of tensors and of torchvision's classes for them. A mask of padding has a longer name, such as ``pixel_mask``.
_LOCATED_NAMES = {
    "boxes": re.compile(r"(.*_)?b?box(es)?|BoundingBoxes"),
    "keypoints": re.compile(r"(.*_)?(keypoints?|landmarks?|joints|heatmaps?)|KeyPoints"),
    "masks": re.compile(r"((gt|target|seg)_)?masks?|mask_labels|seg|segmentations?(_maps?)?|Mask"),
}


def is_named_like_a_label(path: str) -> bool:
    """Whether the tensor, or a container that it is in, has a name such as ``targets`` or ``gt_boxes``."""
    return any(map(_LABEL_NAMES.fullmatch, path.split(".")))


def located_targets(batch: Any, images: torch.Size, is_dense: bool) -> str | None:
    """Whether ``batch`` holds masks, boxes or keypoints for images of that shape, and which of them.

    ``is_dense`` says whether the model gives a map. Only then is a second image a target, and not another view.
    """
    if len(images) < 4:
        return None
    tensors = dict(tensors_in(batch))
    for kind, names in _LOCATED_NAMES.items():
        for path, x in tensors.items():
            if x.ndim > 1 and (names.fullmatch(last_name(path)) or names.fullmatch(type(x).__name__)):
                return kind
    inputs = find_inputs(batch)
    first = next((path for path, x in tensors.items() if x.shape == images), inputs[0] if inputs else "")
    for path, x in tensors.items():
        is_input = path == first or (x.ndim == len(images) - 1 and _list_of(path) == _list_of(first) != "")
        has_samples = x.shape[:1] == images[:1] or is_named_like_a_label(path)
        if is_input or not has_samples or x.ndim < 3 or last_name(path).endswith("_mask"):
            continue
        if min(x.shape[-2:]) > _MOST_COORDINATES and (is_dense or _is_mask_of(x, images)):
            return "masks"
        if x.ndim == 3 and x.is_floating_point() and 2 <= x.shape[-1] <= _MOST_COORDINATES:
            return "keypoints" if x.shape[-1] < 4 else "boxes"
    return None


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


def _is_mask_of(x: Tensor, images: torch.Size) -> bool:
    """Whether it is a map of classes or of other values over those images, and not a further view of them."""
    if not x.is_floating_point() and x.dtype != torch.uint8:
        return True
    channels = 1 if images[1] <= images[-1] else -1
    if x.ndim == len(images) and x.shape[channels] == images[channels]:
        return bool(((x == 0) | (x == 1)).all())
    return set(x.shape[-2:]) <= set(images[1:])


def _list_of(path: str) -> str:
    """The path of the list that holds the tensor as an item, or else an empty string."""
    parent, _, index = path.rpartition(".")
    return parent if index.isdigit() else ""
