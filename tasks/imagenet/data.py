import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from pmh_tasks.common.subsets import in_fixed_order
from pmh_tasks.imagenet import files, labels, packed
from pmh_tasks.imagenet.shifts import SHIFTS
from pmh_tasks.vision.data import ImageDataModule
from pmh_tasks.vision.images import LabelledImages
from torchvision.transforms import v2

from pmh_lightning.errors import PMHError, require_number

_CROPPED_SHARE = 0.875
_VAL_SHARE = 0.02  # of each class's training images


class ImageNetData(ImageDataModule):
    """ImageNet's ILSVRC 2012 (Russakovsky et al., 2015), whose validation images are the test set.

    A batch holds the pixels, the classes and each image's index. A class keeps its number among the 1,000 in any
    subset.

    Args:
        root: The folder that holds the data as its makers, Kaggle or Hugging Face ship it.
        batch_size: The number of images in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        size: The side of a crop, in pixels.
        classes: The most classes to use, which are the same ones for every seed. By default all are used.
        train_per_class: The most training images to use of each class, including those for validation. By default all
            are used.
        test_per_class: The most test images to use of each class. By default all 50 are used.
        shifts: The names of the deployment shifts to score under. By default all are used.
    """

    all_shifts = SHIFTS

    def __init__(
        self,
        root: str = "data/imagenet",
        batch_size: int = 128,
        num_workers: int = 0,
        size: int = 224,
        classes: int | None = None,
        train_per_class: int | None = None,
        test_per_class: int | None = None,
        shifts: list[str] | None = None,
    ) -> None:
        super().__init__(root, batch_size, num_workers, _VAL_SHARE, shifts)
        counts = {
            "size": size,
            "classes": classes,
            "train_per_class": train_per_class,
            "test_per_class": test_per_class,
        }
        for name, count in counts.items():
            if count is not None:
                require_number(name, count, positive=True)
        if train_per_class == 1:
            raise PMHError("`train_per_class`: got 1, but it must be at least 2, since one is kept for validation.")
        self.save_hyperparameters(ignore=["root", "num_workers"])
        self._classes, self._train_per_class, self._test_per_class = classes, train_per_class, test_per_class
        self.size = size
        self._crop = v2.Compose([v2.Resize(round(size / _CROPPED_SHARE)), v2.CenterCrop(size)])
        self._augment = v2.Compose([v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()])

    def prepare_data(self) -> None:
        packed.unpack(self.root, "val")
        tested = self._tested  # reading it may unpack the devkit, which one process must do
        if self.needs_training_data:
            packed.unpack(self.root, "train", tested)

    def read_test_set(self) -> LabelledImages:
        return labelled_images(
            {synset: paths[: self._test_per_class] for synset, paths in self._tested.items()}, self._crop
        )

    def read_training_sets(self) -> tuple[LabelledImages, LabelledImages]:
        found = files.read(self.root, "train", self._tested)
        absent = self._tested.keys() - found.keys()
        if absent:
            raise PMHError(
                f"`data.root`: {self.root} has test images but no training images of {len(absent)} classes, such as "
                f"{min(absent)}. Download or unpack the rest of the training set."
            )
        train, val = {}, {}
        for synset, paths in found.items():
            # By place and not by path, so that the choice does not depend on where the data lies.
            chosen = [
                paths[place] for place in in_fixed_order(list(range(len(paths))), synset)[: self._train_per_class]
            ]
            held = min(math.ceil(_VAL_SHARE * len(chosen)), len(chosen) - 1)
            val[synset], train[synset] = chosen[:held], chosen[held:]
        return labelled_images(train, self._augment), labelled_images(val, self._crop)

    @cached_property
    def _tested(self) -> dict[str, list[str]]:
        paths = files.read(self.root, "val")
        return {synset: paths[synset] for synset in in_fixed_order(list(paths), "classes")[: self._classes]}


def labelled_images(paths: dict[str, list[str]], transform: Callable[[Any], Any]) -> LabelledImages:
    synsets = sorted(paths)
    classes = torch.tensor([labels.synsets().index(synset) for synset in synsets])
    counts = torch.tensor([len(paths[synset]) for synset in synsets])
    return LabelledImages((path for s in synsets for path in paths[s]), transform, classes.repeat_interleave(counts))
