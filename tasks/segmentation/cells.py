"""White blood cells from two laboratories, which stain and photograph them differently."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pmh_tasks.common.layout import Layout
from pmh_tasks.common.subsets import in_fixed_order
from pmh_tasks.segmentation.files import Scene
from pmh_tasks.segmentation.scenes import Scenes
from pmh_tasks.vision.data import ImageDataModule
from pmh_tasks.vision.dense import read_map
from pmh_tasks.vision.shifts import Shift
from torch import Tensor
from torch.utils.data import Dataset

from pmh_lightning.domains.listing import visible_entries
from pmh_lightning.errors import PMHError, require_number

LAYOUT = Layout(
    "white blood cells",
    "Get them from https://github.com/zxaoyou/segmentation_WBC.",
    """
    Dataset 1/
      001.bmp
      001.png
    Dataset 2/
    """,
)
_VAL_SHARE, _SOURCE_TEST_SHARE, _DEPLOYMENT_TEST_SHARE = 0.1, 0.2, 0.5


class BloodCellsData(ImageDataModule):
    """The white blood cells of Zheng et al. (2018): one laboratory's to train on, and the other's as the shift.

    A batch holds the pixels, each pixel's class (background, cytoplasm or nucleus) and each image's index. Half of the
    second laboratory's images are the shifted test set, a tenth is the shifted validation set, and the rest are
    ``target_set``, without their masks.

    Args:
        root: The folder that holds ``Dataset 1`` and ``Dataset 2``.
        batch_size: The number of images in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        size: The side that images are resized to, in pixels. A training crop has seven eighths of it.
    """

    all_shifts: Mapping[str, Shift] = {}

    def __init__(self, root: str = "data/cells", batch_size: int = 16, num_workers: int = 0, size: int = 128) -> None:
        super().__init__(root, batch_size, num_workers, _VAL_SHARE, None)
        require_number("size", size, positive=True)
        self.save_hyperparameters(ignore=["root", "num_workers"])
        self._size, self._crop = (size, size), size * 7 // 8

    def read_test_set(self) -> Scenes:
        self._target_test = self._checked("second laboratory's test", _Cells(self._deployment[2], self._size))
        return _Cells(self._source[2], self._size)

    def read_training_sets(self) -> tuple[Scenes, Scenes]:
        pool, val, _ = self._deployment
        self._target_val = self._checked("second laboratory's validation", _Cells(val, self._size))
        self.target_set = _ImagesAlone(_Cells(pool, self._size, self._crop))
        return _Cells(self._source[0], self._size, self._crop), _Cells(self._source[1], self._size)

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        return {"second_laboratory": self._target_test if dataset is self.test_set else self._target_val}

    @cached_property
    def _source(self) -> tuple[list[Scene], list[Scene], list[Scene]]:
        return _splits(LAYOUT.require(self.root, "Dataset[ _]1", "Dataset1"), _SOURCE_TEST_SHARE)

    @cached_property
    def _deployment(self) -> tuple[list[Scene], list[Scene], list[Scene]]:
        return _splits(LAYOUT.require(self.root, "Dataset[ _]2", "Dataset2"), _DEPLOYMENT_TEST_SHARE)


class _Cells(Scenes):
    def _classes(self, row: int) -> Tensor:
        """The masks are black, grey and white. A few have stray shades, which count as the nearest of the three."""
        mask = read_map(self._labels.path(row), "shade of grey").resize(self._size[::-1], Image.Resampling.NEAREST)
        return torch.from_numpy(np.digitize(np.asarray(mask), (64, 192)).astype(np.uint8))


class _ImagesAlone(Dataset[tuple[Tensor]]):
    def __init__(self, cells: _Cells) -> None:
        self._cells = cells

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, row: int) -> tuple[Tensor]:
        return self._cells[row][:1]


def _splits(folder: Path, test_share: float) -> tuple[list[Scene], list[Scene], list[Scene]]:
    """The images that methods may learn from, and those for validation and for the test."""
    files = {entry.name.lower(): entry.path for entry in visible_entries(folder)}
    stems = in_fixed_order([name.removesuffix(".bmp") for name in files if name.endswith(".bmp")], "cells")
    for stem in (stem for stem in stems if f"{stem}.png" not in files):
        raise PMHError(f"`data.root`: {files[f'{stem}.bmp']} has no mask {stem}.png beside it. Download it again.")
    scenes = [Scene(files[f"{stem}.bmp"], files[f"{stem}.png"]) for stem in stems]
    test, held = round(test_share * len(scenes)), round((test_share + _VAL_SHARE) * len(scenes))
    return scenes[held:], scenes[test:held], scenes[:test]
