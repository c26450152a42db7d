from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from pmh_tasks.vision.shifts import Shift
from torch.utils.data import Dataset

from pmh_lightning.bases import Shifted, SplitDataModule
from pmh_lightning.domains.images.files import ImageFiles
from pmh_lightning.errors import PMHError, require_choice, require_number

_STAGES_WITHOUT_TRAINING_DATA = ("test", "predict")


class ImageDataModule(SplitDataModule, ABC):
    """Images stream from files under ``root``, and reach the model as pixels from 0 to 1."""

    train_set: ImageFiles
    val_set: ImageFiles
    test_set: ImageFiles
    all_shifts: Mapping[str, Shift]
    drops_lone_row = True

    def __init__(
        self, root: str, batch_size: int, num_workers: int, val_share: float, shifts: list[str] | None
    ) -> None:
        super().__init__(batch_size, num_workers)
        require_number("val_share", val_share, positive=True, at_most=0.5)
        for name in shifts or []:
            require_choice("shifts", name, self.all_shifts)
        self.root, self.val_share = Path(root).expanduser(), val_share
        self._shifts = list(self.all_shifts) if shifts is None else shifts

    @abstractmethod
    def read_test_set(self) -> ImageFiles: ...

    @abstractmethod
    def read_training_sets(self) -> tuple[ImageFiles, ImageFiles]:
        """The training and the validation set."""

    @property
    def needs_training_data(self) -> bool:
        """For ``prepare_data``, which is not told the stage. A test should not wait for the far larger training set."""
        return self.trainer is None or self.trainer.state.fn not in _STAGES_WITHOUT_TRAINING_DATA

    def setup(self, stage: str) -> None:
        if not hasattr(self, "test_set"):
            self.test_set = self._checked("test", self.read_test_set())
        if stage not in _STAGES_WITHOUT_TRAINING_DATA and not hasattr(self, "train_set"):
            train, val = self.read_training_sets()
            self.val_set, self.train_set = self._checked("validation", val), self._checked("training", train)

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        return {name: Shifted(dataset, partial(_shift_image, self.all_shifts[name])) for name in self._shifts}

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> tuple[Any, ...]:
        """Images travel as bytes, and are scaled a batch at a time on the device. Convolutions prefer channels last."""
        pixels = batch[0].contiguous(memory_format=torch.channels_last) / 255
        return self.in_precision(pixels), *batch[1:]

    def _checked(self, part: str, images: ImageFiles) -> ImageFiles:
        if not len(images):
            raise PMHError(
                f"`data.root`: {self.root} holds too little to leave any {part} images. Add more of the data."
            )
        rank_zero_info(f"{type(self).__name__}: {len(images):,} {part} images")
        if part != "training":  # the first epoch reads those
            images.require_whole()
        return images


def _shift_image(shift: Shift, item: tuple[Any, ...]) -> tuple[Any, ...]:
    image, *rest = item
    return shift(image / 255).mul(255).round().to(torch.uint8), *rest
