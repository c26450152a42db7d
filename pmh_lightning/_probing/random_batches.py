from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from pmh_lightning._batches.labels import find_inputs
from pmh_lightning._batches.loaders import Indexed
from pmh_lightning._batches.nested import tensors_in
from pmh_lightning._batches.reading import Rows, items
from pmh_lightning._engine import DryRun, Loop
from pmh_lightning.errors import PMHError
from pmh_lightning.randomness import forked


class RandomBatches:
    """A random batch for each step, of a training batch's size or, with ``own_size``, of its DataLoader's."""

    def __init__(self, loop: Loop, name: str, given: Rows, *, fewest_rows: int = 1, own_size: bool = False) -> None:
        source = loop.named_source(name, given)
        self._rows, self._fewest_rows = Indexed.of(name, source), fewest_rows
        self._stream = None if self._rows else _endless(name, source)
        loader = source if own_size and isinstance(source, DataLoader) else loop.train_loader
        self._size = getattr(loader, "batch_size", None)
        self._preparing: DryRun | None = None
        if self._rows is not None and (count := len(self._rows.dataset)) < fewest_rows:
            raise PMHError(f"`{name}`: it needs {fewest_rows} or more samples, and it has {count}. Give more samples.")

    def batch(self, dry_run: DryRun, seed: int) -> Any:
        """Draw a batch, and prepare it as Lightning would for the training step."""
        dry_run.discover()  # from a training batch, and not from a drawn one
        self._preparing = self._preparing or dry_run  # each new one would load training samples again, as its template
        return self._preparing.prepared(self.drawn(dry_run.batch, dry_run.device, seed))

    def drawn(self, training_batch: Any, device: torch.device, seed: int) -> Any:
        """Draw a batch in the form that its loader gives."""
        with forked(device, seed):
            if self._rows is None:
                assert self._stream is not None
                return next(self._stream)
            size = max(self._size or len(next(tensors_in(training_batch))[1]), self._fewest_rows)
            return self._rows.batch(torch.randperm(len(self._rows.dataset))[:size])


def _endless(name: str, source: Rows) -> Iterator[Any]:
    while True:
        most = 0
        for batch in items(name, source):
            if isinstance(batch, str | int):  # as a DataFrame gives its columns' names
                raise PMHError(f"`{name}`: it gave {batch!r} as a batch. Give a tensor or a DataLoader.")
            size = found[1].shape[:1].numel() if (found := find_inputs(batch)) else 1
            most = max(most, size)
            if size > 1 or most == 1:  # a lone sample that is left over has no batch statistics
                yield batch
        if most == 0:
            raise PMHError(
                f"`{name}`: it gave no batch. Give a DataLoader or a list, which can be read again and again."
            )
