"""Reads tensors, files, data sets and loaders as one stream of checked rows."""

import itertools
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from pmh_lightning._batches.labels import Labels, find_inputs, find_labels
from pmh_lightning._batches.nested import is_graph
from pmh_lightning._core.randomness import forked
from pmh_lightning.errors import PMHError

#: A tensor or an array ``(rows, ...)``, a pair ``(x, y)`` of them, a ``.npy`` or ``.npz`` file, a Dataset, or batches.
Rows = Any
#: From a batch's inputs to the values that are estimated from, such as a hidden layer's.
FeatureFunction = Callable[[Any], Tensor]

_ROWS_AT_ONCE = 64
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
                f"{self.name}: each row needs one whole number as its {what}. "
                "Give a pair (x, y), or batches that hold y."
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
        raise PMHError(f"{name}: there are no rows to estimate from. Give at least one.")


def to_batch(name: str, item: Any, features: FeatureFunction | None, first_row: int) -> Batch:
    inputs = item[0] if isinstance(item, tuple | list) and not isinstance(features, OfWholeBatch) else item
    with torch.no_grad():
        values = (find_inputs(inputs) or ("", inputs))[1] if features is None else features(inputs)
    if not isinstance(values, Tensor) or values.ndim < 2:
        found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        if features is not None:
            raise PMHError(f"features: it gave {found} for {name}, but it must give a tensor (rows, ...).")
        raise PMHError(f"{name}: got {found}, but batches must be tensors (rows, ...), or tuples led by one.")
    if not (finite := values.flatten(1).isfinite().all(dim=1)).all():
        raise PMHError(f"{name}: row {first_row + int(finite.int().argmin())} holds NaN or infinity. Drop or mend it.")
    # Differences of unsigned pixels would wrap around.
    return Batch(name, values.detach().to(_CPU, torch.promote_types(values.dtype, torch.float32)), item)


def items(name: str, source: Rows) -> Iterator[Any]:
    """The source's batches. Starting a DataLoader draws from the global generator, which is left as it was."""
    if (columns := as_columns(name, source)) is not None:
        for start in range(0, len(columns[0]), _ROWS_AT_ONCE):
            yield tuple(to_tensor(name, column[start : start + _ROWS_AT_ONCE]) for column in columns)
        return
    if isinstance(source, Dataset):
        source = DataLoader(source, _ROWS_AT_ONCE, collate_fn=collate)
    if not isinstance(source, Iterable):
        raise PMHError(f"{name}: got {type(source).__name__}. Give a tensor, a file, a Dataset or a DataLoader.")
    with forked(_CPU) if isinstance(source, DataLoader) else nullcontext():
        batches = iter(source)
        first = next(batches, None)  # a sampler draws its order only now
    if first is not None:
        for batch in itertools.chain([first], batches):
            yield _with_tensors(name, batch)


def collate(rows: list[Any]) -> Any:
    if not is_graph(rows[0]):
        return default_collate(rows)
    from torch_geometric.data import Batch as Graphs  # an extra

    return Graphs.from_data_list(rows)


def as_columns(name: str, source: Rows) -> tuple[Any, ...] | None:
    """Inputs and any labels, if the source holds all its rows at once."""
    if isinstance(source, str | Path):
        source = _load(name, Path(source).expanduser())
    if isinstance(source, Tensor | np.ndarray):
        source = (source,)
    elif (
        not (isinstance(source, tuple) and all(isinstance(column, Tensor | np.ndarray) for column in source))
        or len({tuple(column.shape[1:]) for column in source}) <= 1
    ):
        return None
    if source[0].ndim < 2:
        raise PMHError(f"{name}: got shape {tuple(source[0].shape)}, but it must be (rows, ...). One row is x[None].")
    if len({len(column) for column in source}) > 1:
        raise PMHError(f"{name}: its parts have {[len(c) for c in source]} rows. Give one label for each row.")
    return source


def to_tensor(name: str, rows: Any) -> Tensor:
    try:
        return rows if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows))
    except TypeError as error:
        raise PMHError(f"{name}: it holds values of type {rows.dtype}. Give numbers, for classes too.") from error


def require_order(name: str, source: Rows) -> None:
    samplers = getattr(source, "sampler", None), getattr(getattr(source, "batch_sampler", None), "sampler", None)
    shuffling = RandomSampler | SubsetRandomSampler | WeightedRandomSampler
    if any(isinstance(sampler, shuffling) or getattr(sampler, "shuffle", False) for sampler in samplers):
        raise PMHError(f"{name}: this DataLoader shuffles, so its rows cannot be paired. Use shuffle=False.")


def require_rereadable(name: str, source: Rows) -> None:
    if isinstance(source, Iterator):
        raise PMHError(f"{name}: it is read more than once, which an iterator cannot be. Give a DataLoader or a list.")


def require_same_shape(first: str, shape: torch.Size, batch: Batch) -> None:
    if batch.values.shape[1:] != shape:
        raise PMHError(
            f"Rows of {first} have shape {tuple(shape)} and rows of {batch.name} {tuple(batch.values.shape[1:])}. "
            "Give all the same shape, or features that pool them."
        )


def _with_tensors(name: str, batch: Any) -> Any:
    if type(batch) in (tuple, list):
        return type(batch)(_with_tensors(name, part) for part in batch)
    return to_tensor(name, batch) if isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf" else batch


def _load(name: str, path: Path) -> Any:
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        arrays = {key.lower(): content[key] for key in content}
        return (arrays["x"], arrays["y"]) if "y" in arrays else arrays["x"]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        problem = f"cannot be read ({type(error).__name__})" if path.exists() else "does not exist"
        raise PMHError(f"{name}: {path} {problem}. Give a .npy file, or a .npz file of x and any labels y.") from error
