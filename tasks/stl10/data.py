from pathlib import Path
from typing import Any

import torch
from pmh_tasks.common.archives import unpack
from pmh_tasks.common.layout import find
from pmh_tasks.common.subsets import first_rows, in_fixed_order
from pmh_tasks.stl10 import files
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset

from pmh_lightning.bases import SplitDataModule
from pmh_lightning.errors import PMHError, require_number

_VAL_SHARE = 0.1


class STL10Data(SplitDataModule):
    """STL-10 (Coates, Ng and Lee, 2011), CIFAR-10 or a folder of images, as pixels from 0 to 1 in a fixed order.

    Args:
        root: The folder that holds STL-10, CIFAR-10, or a folder of images for each class.
        batch_size: The number of images in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        train_images: The number of training images to use, for a reduced run. By default all are used.
        val_images: The number of validation images to use, for a reduced run. By default all are used.
        test_images: The number of test images to use, for a reduced run. By default all are used.
        unlabelled_images: The number of STL-10's 100,000 unlabelled images to add to the training set, with the label
            -1.
        side: The side of the square that the images of a folder are resized and cropped to, in pixels.
    """

    def __init__(
        self,
        root: str = "data/stl10",
        batch_size: int = 50,
        num_workers: int = 0,
        train_images: int | None = None,
        val_images: int | None = None,
        test_images: int | None = None,
        unlabelled_images: int = 0,
        side: int = 224,
    ) -> None:
        super().__init__(batch_size, num_workers)
        require_number("side", side, positive=True)
        self._root, self._side = Path(root).expanduser(), side
        self._counts = {"train": train_images, "val": val_images, "test": test_images, "unlabelled": unlabelled_images}

    def prepare_data(self) -> None:
        if files.find_stl10(self._root) is None and (archive := next(find(self._root, files.ARCHIVE), None)):
            unpack(archive)

    def setup(self, stage: str) -> None:
        if hasattr(self, "test_set"):
            return
        train, test = files.read(self._root, self._side)
        order = _order(train)
        held = max(1, round(_VAL_SHARE * len(order)))
        self.train_set = self._first("train", train, order[held:])
        if self._counts["unlabelled"]:
            unlabelled = files.read_unlabelled(self._root)
            self.train_set = ConcatDataset([self.train_set, self._first("unlabelled", unlabelled, _order(unlabelled))])
        self.val_set = self._first("val", train, order[:held])
        self.test_set = self._first("test", test, _order(test))

    def train_dataloader(self) -> DataLoader[Any]:
        """Not shuffled: a larger subset then starts with the batches of a smaller one, whose features are cached."""
        return self._loader(self.train_set)

    def _first(self, part: str, images: files.Images, rows: list[int]) -> "_Pixels":
        if not rows:
            raise PMHError(f"`data.root`: {self._root} holds too little to leave any {part} images. Add more.")
        return _Pixels(images, first_rows(f"{part}_images", self._counts[part], rows))


def _order(images: files.Images) -> list[int]:
    return in_fixed_order(list(range(len(images.labels))), "subset")


class _Pixels(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, images: files.Images, rows: list[int]) -> None:
        self._images, self._rows = images, torch.tensor(rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        row = int(self._rows[index])
        return self._images.read(row) / 255, self._images.labels[row]
