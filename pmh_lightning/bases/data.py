import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from pmh_lightning.errors import require_number
from pmh_lightning.randomness import derive_seed, forked

Loaders = DataLoader[Any] | dict[str, DataLoader[Any]]


class SplitDataModule(LightningDataModule):
    """The base class of DataModules that have a training, a validation and a test set, and may shift them.

    A subclass's ``setup`` sets ``train_set``, ``val_set`` and ``test_set``. If it also writes ``shifted``, validation
    and testing get a loader for each shift after the clean one. Predictions are of the test set.

    Args:
        batch_size: The number of samples in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.

    Raises:
        PMHError: If ``batch_size`` is not positive, or if ``num_workers`` is negative.

    Example:
        >>> class Numbers(SplitDataModule):
        ...     def setup(self, stage):
        ...         self.train_set, self.val_set, self.test_set = torch.arange(12.0).chunk(3)
        ...     def shifted(self, dataset):
        ...         return {"doubled": Shifted(dataset, lambda x: 2 * x)}
        >>> data = Numbers(batch_size=4)
        >>> data.setup("test")
        >>> list(data.test_dataloader())
        ['clean', 'doubled']
    """

    train_set: Dataset[Any]
    val_set: Dataset[Any]
    test_set: Dataset[Any]
    collate: Callable[[list[Any]], Any] = staticmethod(default_collate)
    #: Whether training leaves out a last batch of one sample, of which BatchNorm may have no statistics.
    drops_lone_row = False

    def __init__(self, batch_size: int, num_workers: int = 0) -> None:
        super().__init__()
        require_number("batch_size", batch_size, positive=True)
        require_number("num_workers", num_workers)
        self.batch_size = batch_size
        self.num_workers = num_workers

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        """Make the shifted versions of the validation or the test set. By default there are none.

        Args:
            dataset: The clean data, which is ``val_set`` or ``test_set``.

        Returns:
            The data under each deployment shift, by the name of the shift.
        """
        return {}

    def train_dataloader(self) -> DataLoader[Any]:
        rows = math.ceil(len(self.train_set) / (self.trainer.world_size if self.trainer else 1))  # type: ignore[arg-type]
        drop_last = self.drops_lone_row and rows > 1 and rows % self.batch_size == 1
        return self._loader(self.train_set, shuffle=True, drop_last=drop_last)

    def val_dataloader(self) -> Loaders:
        """The shifts are left out while training, where they would multiply the cost of each validation."""
        is_fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        return self._loader(self.val_set) if is_fitting else self._with_shifts(self.val_set)

    def test_dataloader(self) -> Loaders:
        return self._with_shifts(self.test_set)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.test_set)

    def in_precision(self, values: Tensor) -> Tensor:
        """Cast a tensor to the Trainer's precision.

        Lightning casts a batch before the transfer hooks, so what they make or uncover must be cast again.

        Args:
            values: A tensor that a transfer hook has made.

        Returns:
            The tensor in the Trainer's precision, or unchanged if there is no Trainer.
        """
        return self.trainer.precision_plugin.convert_input(values) if self.trainer else values

    @property
    def _pins_memory(self) -> bool:
        """Pinned batches are copied to a GPU while it computes. Only CUDA has such memory."""
        return self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"

    def _rows_scored_at_once(self, dataset: Dataset[Any]) -> int:
        return self.batch_size

    def _with_shifts(self, dataset: Dataset[Any]) -> Loaders:
        shifts = {name: self._loader(shifted) for name, shifted in self.shifted(dataset).items()}
        return {"clean": self._loader(dataset), **shifts} if shifts else self._loader(dataset)

    def _loader(self, dataset: Dataset[Any], shuffle: bool = False, drop_last: bool = False) -> DataLoader[Any]:
        return DataLoader(
            dataset,
            batch_size=self.batch_size if shuffle else self._rows_scored_at_once(dataset),
            shuffle=shuffle,
            drop_last=drop_last,
            collate_fn=self.collate,
            num_workers=self.num_workers,
            persistent_workers=shuffle and self.num_workers > 0,
            pin_memory=self._pins_memory,
        )


class Shifted(Dataset[Any]):
    """A data set whose items are those of another one, after a change.

    The change's random draws follow from the item's index alone, so every run sees the same data.

    Args:
        dataset: The clean data set.
        change: A function from a whole item, with its label, to the shifted item.

    Example:
        >>> Shifted([1, 2, 3], lambda x: 10 * x)[1]
        20
    """

    def __init__(self, dataset: Dataset[Any], change: Callable[[Any], Any]) -> None:
        self._dataset, self._change = dataset, change

    def __len__(self) -> int:
        return len(self._dataset)  # type: ignore[arg-type]

    def __getitem__(self, index: int) -> Any:
        with forked(torch.device("cpu"), derive_seed("shift", int(index))):
            return self._change(self._dataset[index])
