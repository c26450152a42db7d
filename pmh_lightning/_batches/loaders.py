"""Data that a callback reads beside the training loop, without disturbing its order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Generator, Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from pmh_lightning._batches.reading import Rows, as_columns, collate, to_tensor
from pmh_lightning._compat import unwrapped_sampler
from pmh_lightning.errors import PMHError, choices_hint

_USUAL_BATCH_SIZE = 32


@dataclass(frozen=True)
class Indexed:
    """Samples that can be fetched in any order, and how to make a batch of them."""

    dataset: Any
    collate: Any = collate
    batch_size: int = _USUAL_BATCH_SIZE
    drop_last: bool = False

    @staticmethod
    def of(name: str, source: Rows) -> "Indexed | None":
        if (columns := as_columns(name, source)) is not None:
            return Indexed(_Columns(name, columns))
        dataset = source.dataset if isinstance(source, DataLoader) else source
        if not isinstance(source, DataLoader | Dataset) or isinstance(dataset, IterableDataset):
            return None
        if isinstance(source, Dataset):
            return Indexed(source)
        if source.batch_sampler is None:
            return None
        dataset = _sampled_part(dataset, getattr(source.batch_sampler, "sampler", None))
        return Indexed(dataset, source.collate_fn, source.batch_size or _USUAL_BATCH_SIZE, source.drop_last)

    def in_order(self) -> DataLoader[Any]:
        return self._loader(list(torch.arange(len(self.dataset)).split(self.batch_size)))

    def sample(self, rows: int, generator: Generator) -> DataLoader[Any]:
        batches = list(torch.randperm(len(self.dataset), generator=generator)[:rows].split(self.batch_size))
        if len(batches) > 1 and (self.drop_last or len(batches[-1]) == 1) and len(batches[-1]) < self.batch_size:
            batches.pop()
        return self._loader(batches)

    def batch(self, rows: Tensor) -> Any:
        return self.collate([self.dataset[row] for row in rows.tolist()])

    def _loader(self, batches: list[Tensor]) -> DataLoader[Any]:
        return DataLoader(self.dataset, batch_sampler=[rows.tolist() for rows in batches], collate_fn=self.collate)


def _sampled_part(dataset: Any, sampler: Any) -> Any:
    """A sampler may split one data set into training and test samples, and the others must not be read."""
    sampler = unwrapped_sampler(sampler)
    indices = sampler if isinstance(sampler, Tensor) else getattr(sampler, "indices", sampler)
    return Subset(dataset, list(map(int, indices))) if isinstance(indices, Sequence | np.ndarray | Tensor) else dataset


class _Columns:
    def __init__(self, name: str, columns: tuple[Any, ...]) -> None:
        self._name, self._columns = name, columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, row: int) -> tuple[Tensor, ...]:
        return tuple(to_tensor(self._name, column[row]) for column in self._columns)


def training_rows(trainer: Trainer) -> Indexed | None:
    """None unless training reads one DataLoader over an indexed data set."""
    loader = trainer.train_dataloader
    return Indexed.of("train", loader) if isinstance(loader, DataLoader) else None


def first_loader(loaders: Any) -> Any:
    """Of several, the first holds the clean samples."""
    if isinstance(loaders, Mapping):
        return next(iter(loaders.values()))
    return loaders[0] if isinstance(loaders, list) and loaders and isinstance(loaders[0], DataLoader) else loaders


def named_source(trainer: Trainer, argument: str, given: Rows) -> Rows:
    """A string names a method or an attribute of the DataModule or the module; or else a file."""
    if not isinstance(given, str) or Path(given).suffix:
        return given
    owners = [trainer.datamodule, trainer.lightning_module]  # type: ignore[attr-defined]
    for owner in owners:
        if (found := getattr(owner, given, None)) is not None:
            return found() if callable(found) else found
    names = {name for owner in owners for name in dir(owner) if name.endswith(("dataloader", "_set", "dataset"))}
    raise PMHError(
        f"`{argument}`: neither the DataModule nor the module has {given!r}. {choices_hint(given, sorted(names))}"
    )
