"""The checked values and labels that an estimator reads from each batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._batches.labels import Labels, find_inputs, find_labels
from pmh_lightning._batches.reading import Rows, items
from pmh_lightning.errors import PMHError

#: From a batch's inputs to the values that are estimated from, such as a hidden layer's.
FeatureFunction = Callable[[Any], Tensor]

_CPU = torch.device("cpu")


class OfWholeBatch:
    """Marks features that are given the batch as it is, and not its inputs alone."""


@dataclass(frozen=True)
class Batch:
    """``values`` are finite, on the CPU and of at least single precision. ``item`` is what the source gave."""

    name: str
    values: Tensor
    item: Any

    def labels(self, key: Labels | None = None) -> Tensor | None:
        labels = find_labels(self.item, key, "key")
        return labels.cpu() if labels is not None and labels.shape[:1] == self.values.shape[:1] else None

    def classes(self, key: Labels | None = None) -> Tensor:
        labels = self.labels(key)
        if labels is None or labels.numel() != len(labels) or not (labels == labels.long()).all():
            what = "class" if key is None else f"environment under {key!r}"
            raise PMHError(
                f"`{self.name}`: each sample needs one whole number as its {what}. Give a pair (x, y), or batches "
                "that hold y."
            )
        return labels.flatten().long()


def read(name: str, source: Rows, features: FeatureFunction | None = None) -> Iterator[Batch]:
    seen = 0
    for item in items(name, source):
        batch = to_batch(name, item, features, seen)
        seen += len(batch.values)
        if len(batch.values):
            yield batch
    if seen == 0:
        raise PMHError(f"`{name}`: there are no samples to estimate from. Give at least one.")


def to_batch(name: str, item: Any, features: FeatureFunction | None, first_row: int) -> Batch:
    inputs = item[0] if isinstance(item, tuple | list) and not isinstance(features, OfWholeBatch) else item
    with torch.no_grad():
        values = (find_inputs(inputs) or ("", inputs))[1] if features is None else features(inputs)
    if not isinstance(values, Tensor) or values.ndim < 2:
        found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        if features is not None:
            raise PMHError(
                f"`features`: it gave {found} for `{name}`, but it must give a tensor of shape (batch, ...)."
            )
        raise PMHError(
            f"`{name}`: got {found}, but batches must be tensors of shape (batch, ...), or tuples that start with one."
        )
    are_ids = values.dtype in (torch.int32, torch.int64) and (
        name.startswith(("originals", "rewrites")) or (find_inputs(inputs) or ("",))[0].endswith("input_ids")
    )
    if are_ids:
        raise PMHError(
            f"`{name}`: it holds token ids, whose differences mean nothing. Pass `features=LayerOutput(model, LAYER, "
            "dim=-1)` to estimate from their embeddings, or give the callback a SecondView. If they are counts, "
            "convert them to floats."
        )
    if not (finite := values.flatten(1).isfinite().all(dim=1)).all():
        raise PMHError(
            f"`{name}`: sample {first_row + int(finite.int().argmin())} holds NaN or infinity. Drop or mend it."
        )
    # Differences of unsigned pixels would wrap around.
    return Batch(name, values.detach().to(_CPU, torch.promote_types(values.dtype, torch.float32)), item)


def require_same_shape(first: str, shape: torch.Size, batch: Batch) -> None:
    if batch.values.shape[1:] != shape:
        raise PMHError(
            f"The samples of `{first}` have shape {tuple(shape)}, and those of `{batch.name}` have "
            f"{tuple(batch.values.shape[1:])}. Give all the same shape, or pass `features` that pool them."
        )
