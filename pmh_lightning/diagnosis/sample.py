"""Reads any kind of data as one small test loader."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning._batches.loaders import Indexed, first_loader
from pmh_lightning._batches.nested import cloned, tensors_in
from pmh_lightning._batches.reading import as_columns, items, to_tensor
from pmh_lightning._engine import Patch
from pmh_lightning.errors import PMHError
from pmh_lightning.randomness import forked, generator_for


def as_dataset(data: Any, model: nn.Module) -> Any:
    """Arrays in the model's precision. Targets may have the inputs' shape, so two arrays are never two batches."""
    is_pair = isinstance(data, tuple) and len(data) == 2 and all(isinstance(x, Tensor | np.ndarray) for x in data)
    if is_pair and data[0].shape == data[1].shape:
        columns = data
    elif (columns := as_columns("data", data)) is None:
        return data
    dtype = torch.promote_types(next(model.parameters(), torch.empty(0)).dtype, torch.float32)
    tensors = (to_tensor("data", column) for column in columns)
    return TensorDataset(*(x.to(dtype) if x.dtype == torch.float64 else x for x in tensors))


class Sample:
    """Up to ``rows`` samples from all over the data, read once so that every test sees the same. None takes all."""

    def __init__(self, rows: int | None, seed: int) -> None:
        self._rows, self._seed = rows, seed
        self._batches: list[Any] = []

    def of(self, loaders: Any) -> Any:
        loaders = first_loader(loaders)
        if self._rows is None and isinstance(loaders, DataLoader):
            return loaders
        if not self._batches:
            with forked(torch.device("cpu"), self._seed):
                self._batches = self._read(loaders)
        if not self._batches:
            raise PMHError("`data`: it holds no samples. Give a DataLoader, or a DataModule with test data.")
        return self

    @contextmanager
    def standing_in(self, owner: object) -> Iterator[None]:
        """For the ``test_dataloader`` of a DataModule or a module, whose other hooks still run."""
        with Patch(owner, "test_dataloader", lambda own: self if self._batches else self.of(own())):
            yield

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        """Copies, since a step may change its batch in place."""
        return (cloned(batch) for batch in self._batches)

    def _read(self, source: Any) -> list[Any]:
        indexed = Indexed.of("data", source)
        if indexed is not None and self._rows is not None and len(indexed.dataset) > self._rows:
            return list(indexed.sample(self._rows, generator_for("cpu", self._seed, "sample")))
        batches, rows = [], 0
        for batch in items("data", source):
            batches.append(batch)
            rows += sum(len(tensor) for _, tensor in itertools.islice(tensors_in(batch), 1))
            if indexed is None and self._rows is not None and rows >= self._rows:
                break
        return batches
