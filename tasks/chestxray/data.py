from collections.abc import Callable
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from pmh_tasks.chestxray import files
from pmh_tasks.chestxray.shifts import SHIFTS
from pmh_tasks.common.folds import OnOneFold
from pmh_tasks.common.subsets import held_out, in_fold
from pmh_tasks.vision.data import ImageDataModule
from pmh_tasks.vision.images import LabelledImages
from torchvision.transforms import v2

from pmh_lightning.errors import require_number

_FOLDS = 5
_VAL_SHARE = 0.1  # of the training patients


class ChestXrayData(OnOneFold, ImageDataModule):
    """NIH ChestX-ray14 (Wang et al., 2017), split so that no patient is in two splits.

    A batch holds the pixels, the findings and each image's index.

    Args:
        root: The folder that holds the table of findings, the lists of the official split, and the images.
        batch_size: The number of images in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        size: The side that images are resized to, in pixels.
        shifts: The names of the deployment shifts to score under. By default all are used.
        partial: Whether to go on if only some of the listed images are in the table or under ``root``.
        fold: The fifth of the patients to test on, from 0 to 4, in place of the official test set. It is for a copy
            that is too small for one test set to say much.
    """

    all_shifts = SHIFTS

    def __init__(
        self,
        root: str = "data/chestxray",
        batch_size: int = 32,
        num_workers: int = 0,
        size: int = 224,
        shifts: list[str] | None = None,
        partial: bool = False,
        fold: int | None = None,
    ) -> None:
        super().__init__(root, batch_size, num_workers, _VAL_SHARE, shifts)
        self._resize, self._augment = resized_and_augmented(size)
        self._choose_fold(fold, _FOLDS)
        self.save_hyperparameters(ignore=["root", "num_workers"])
        self._partial = partial

    def prepare_data(self) -> None:
        files.unpack(self.root)

    def read_test_set(self) -> LabelledImages:
        return _images(self._index[self._index["is_test"]], self._resize)

    def read_training_sets(self) -> tuple[LabelledImages, LabelledImages]:
        rows = self._index[~self._index["is_test"]]
        is_val = held_out(rows["patient"], _VAL_SHARE)
        return _images(rows[~is_val], self._augment), _images(rows[is_val], self._resize)

    @cached_property
    def _index(self) -> pd.DataFrame:
        index = files.read_index(self.root, self._partial, split=self._fold is None)
        return index if self._fold is None else index.assign(is_test=in_fold(index["patient"], self._fold, _FOLDS))


def resized_and_augmented(size: int) -> tuple[v2.Transform, v2.Transform]:
    """The transforms for scoring and for training."""
    require_number("size", size, positive=True)
    crop = v2.RandomResizedCrop(size, (0.8, 1), (0.9, 1.1))
    return v2.Resize((size, size)), v2.Compose([crop, v2.RandomHorizontalFlip()])


def _images(rows: pd.DataFrame, transform: Callable[[Any], Any]) -> LabelledImages:
    return LabelledImages(rows["path"], transform, torch.tensor(rows[list(files.FINDINGS)].to_numpy("float32")))
