from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pmh_tasks.common.subsets import held_out, in_fixed_order
from pmh_tasks.segmentation import files
from pmh_tasks.segmentation.files import Scene
from pmh_tasks.segmentation.scenes import Scenes
from pmh_tasks.vision.data import ImageDataModule
from pmh_tasks.vision.shifts import Shift
from torch.utils.data import DataLoader, Dataset

from pmh_lightning.bases import Shifted
from pmh_lightning.errors import PMHError, require_number

#: Neighbouring frames look alike, so GTA5 is split in this many stretches.
_STRETCHES = 250


class StreetScenesData(ImageDataModule):
    """GTA5 (Richter et al., 2016) to train on, and Cityscapes (Cordts et al., 2016) as the shift.

    A batch holds the pixels, each pixel's class and each image's index. Cityscapes' val is the shifted test set. Some
    cities of its train are the shifted validation set, and ``target_dataloader`` gives images of the others without
    labels.

    Args:
        root: The folder that holds both data sets, unpacked or as their zip files.
        batch_size: The number of images in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        height: The height that GTA5's images are resized to, at 16:9.
        target_height: The height that Cityscapes' images are resized to, at 2:1.
        crop: The side of a training crop, in pixels.
        val_share: The share of GTA5 that is set aside for validation, and again for the clean test. It is also the
            share of Cityscapes' training cities that is set aside, with a minimum of one.
        target_images: The number of Cityscapes images that methods may estimate from, or null for all.
    """

    all_shifts: Mapping[str, Shift] = {}

    def __init__(
        self,
        root: str = "data/segmentation",
        batch_size: int = 8,
        num_workers: int = 0,
        height: int = 720,
        target_height: int = 512,
        crop: int = 512,
        val_share: float = 0.02,
        target_images: int | None = 512,
    ) -> None:
        super().__init__(root, batch_size, num_workers, val_share, None)
        for name, side in (("height", height), ("target_height", target_height)):
            require_number(name, side, positive=True)
        require_number("crop", crop, positive=True, at_most=min(height, target_height))
        if target_images is not None:
            require_number("target_images", target_images, positive=True)
        self.save_hyperparameters(ignore=["root", "num_workers"])
        self._size, self._target_size = (height, round(height * 16 / 9)), (target_height, 2 * target_height)
        self._crop, self._target_images = crop, target_images

    def prepare_data(self) -> None:
        files.unpack(self.root)

    def read_test_set(self) -> Scenes:
        self._target_test = self._scored_target("Cityscapes test", files.cityscapes(self.root, "val"))
        return Scenes(self._source[2], self._size)

    def read_training_sets(self) -> tuple[Scenes, Scenes]:
        scenes = files.cityscapes(self.root, "train")
        pool, val = _split(scenes, [Path(scene.image).parent.name for scene in scenes], self.val_share, "validation")
        if not pool:
            raise PMHError(
                f"`data.root`: Cityscapes' train under {self.root} has one city, but needs two. Add more of it."
            )
        self._target_val = self._scored_target("Cityscapes validation", val)
        chosen = in_fixed_order(list(range(len(pool))), "target")[: self._target_images]
        self._pool = Scenes([pool[place] for place in chosen], self._target_size, self._crop)
        return Scenes(self._source[0], self._size, self._crop), Scenes(self._source[1], self._size)

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        return {"cityscapes": self._target_test if dataset is self.test_set else self._target_val}

    def target_dataloader(self) -> DataLoader[Any]:
        """Each image has one crop, since an estimate reads them twice."""
        return self._loader(Shifted(self._pool, _image_alone))

    @cached_property
    def _source(self) -> tuple[list[Scene], list[Scene], list[Scene]]:
        """GTA5's training, validation and test frames."""
        scenes = files.gta5(self.root)
        rest, test = _split(scenes, _stretches(scenes), self.val_share, "test")
        return *_split(rest, _stretches(rest), self.val_share, "validation"), test

    def _scored_target(self, part: str, scenes: list[Scene]) -> Dataset[Any]:
        return self._checked(part, Scenes(scenes, self._target_size, keeps_label_size=True))


def _stretches(scenes: list[Scene]) -> Any:
    return np.arange(len(scenes)) * _STRETCHES // max(len(scenes), 1)


def _split(scenes: list[Scene], groups: Any, share: float, purpose: str) -> tuple[list[Scene], list[Scene]]:
    is_held = held_out(groups, share, purpose)
    return [scenes[row] for row in np.flatnonzero(~is_held)], [scenes[row] for row in np.flatnonzero(is_held)]


def _image_alone(item: tuple[Any, ...]) -> tuple[Any, ...]:
    return item[:1]
