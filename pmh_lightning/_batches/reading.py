"""Reads tensors, files, data sets and loaders as one stream of batches."""

import itertools
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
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

from pmh_lightning._batches.nested import is_graph
from pmh_lightning.errors import PMHError
from pmh_lightning.randomness import forked

#: A tensor or an array ``(batch, ...)``, a pair ``(x, y)`` of them, a ``.npy`` or ``.npz`` file, a Dataset, or batches.
Rows = Any


_ROWS_AT_ONCE = 64


def items(name: str, source: Rows) -> Iterator[Any]:
    """The source's batches. Starting a DataLoader draws from the global generator, which is left as it was."""
    if (columns := as_columns(name, source)) is not None:
        for start in range(0, len(columns[0]), _ROWS_AT_ONCE):
            yield tuple(to_tensor(name, column[start : start + _ROWS_AT_ONCE]) for column in columns)
        return
    if isinstance(source, Mapping):
        tensors = _tokens(name, source)
        for start in range(0, len(next(iter(tensors.values()), ())), _ROWS_AT_ONCE):
            yield {key: x[start : start + _ROWS_AT_ONCE] for key, x in tensors.items()}
        return
    if isinstance(source, Dataset):
        source = DataLoader(source, _ROWS_AT_ONCE, collate_fn=collate)
    if not isinstance(source, Iterable):
        raise PMHError(f"`{name}`: got {type(source).__name__}. Give a tensor, a file, a Dataset or a DataLoader.")
    with forked(torch.device("cpu")) if isinstance(source, DataLoader) else nullcontext():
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
    """Inputs and any labels, if the source holds all its samples at once."""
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
        raise PMHError(
            f"`{name}`: got shape {tuple(source[0].shape)}, but it must be (samples, ...). For one sample, pass "
            "`x[None]`."
        )
    if len({len(column) for column in source}) > 1:
        raise PMHError(f"`{name}`: its parts have {[len(c) for c in source]} samples. Give one label for each sample.")
    return source


def to_tensor(name: str, rows: Any) -> Tensor:
    try:
        return rows if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows))
    except TypeError as error:
        raise PMHError(f"`{name}`: it holds values of type {rows.dtype}. Give numbers, for classes too.") from error


def require_order(name: str, source: Rows) -> None:
    samplers = getattr(source, "sampler", None), getattr(getattr(source, "batch_sampler", None), "sampler", None)
    shuffling = RandomSampler | SubsetRandomSampler | WeightedRandomSampler
    if any(isinstance(sampler, shuffling) or getattr(sampler, "shuffle", False) for sampler in samplers):
        raise PMHError(f"`{name}`: this DataLoader shuffles, so its samples cannot be paired. Use `shuffle=False`.")


def require_rereadable(name: str, source: Rows) -> None:
    if isinstance(source, Iterator):
        raise PMHError(
            f"`{name}`: it is read more than once, which an iterator cannot be. Give a DataLoader or a list."
        )


def _tokens(name: str, encoding: Mapping[str, Any]) -> dict[str, Tensor]:
    """A tokeniser's output, or any other mapping that holds each of its columns whole."""
    try:
        tensors = {key: torch.as_tensor(column) for key, column in encoding.items()}
    except (TypeError, ValueError, RuntimeError):
        tensors = {}
    if len({x.shape[:1] for x in tensors.values()}) != 1 or any(x.ndim == 0 for x in tensors.values()):
        raise PMHError(
            f"`{name}`: a mapping must hold tensors with one entry for each sample. Call a tokeniser with "
            "`padding=True`."
        )
    return tensors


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
        raise PMHError(
            f"`{name}`: {path} {problem}. Give a .npy file, or a .npz file of x and any labels y."
        ) from error
