"""Children's chest X-rays with and without pneumonia, which the PMH authors' own scripts use."""

import re
from pathlib import Path

import numpy as np
import torch
from pmh_tasks.chestxray.data import resized_and_augmented
from pmh_tasks.chestxray.shifts import SHIFTS
from pmh_tasks.common import archives
from pmh_tasks.common.layout import Layout, find
from pmh_tasks.common.subsets import first_rows, held_out, in_fixed_order
from pmh_tasks.vision.data import ImageDataModule
from pmh_tasks.vision.images import LabelledImages, image_names

from pmh_lightning.errors import PMHError

CLASSES = ("normal", "pneumonia")
LAYOUT = Layout(
    "pneumonia X-rays",
    "Get ChestXRay2017.zip from https://data.mendeley.com/datasets/rscbjbr9sj/2, or "
    "paultimothymooney/chest-xray-pneumonia from Kaggle.",
    """
    chest_xray/  (or its zip file)
      train/NORMAL/IM-0115-0001.jpeg
      train/PNEUMONIA/person1_bacteria_1.jpeg
      test/
      val/       (if the copy has it)
    """,
)
#: The publisher numbers the patients of each diagnosis separately.
_PATIENT = re.compile(r"(?i)person\d+_[a-z]+|(normal2-)?im-\d+|[a-z]+-\d+")
_VAL_SHARE = 0.1  # of the training patients


class PneumoniaData(ImageDataModule):
    """The pneumonia X-rays of Kermany et al. (2018), with the publisher's test set.

    A batch holds the pixels, the class (0 for normal, 1 for pneumonia) and each image's index. A tenth of the other
    patients is set aside for validation, since the 16 images of ``val/`` are too few.

    Args:
        root: The folder that holds ``train/`` and ``test/``, at any depth, or their zip file.
        batch_size: The number of images in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        size: The side that images are resized to, in pixels.
        shifts: The names of the deployment shifts to score under. By default all are used.
        train_images: The number of images to train on, for a reduced run. By default all are used.
    """

    all_shifts = SHIFTS

    def __init__(
        self,
        root: str = "data/pneumonia",
        batch_size: int = 32,
        num_workers: int = 0,
        size: int = 224,
        shifts: list[str] | None = None,
        train_images: int | None = None,
    ) -> None:
        super().__init__(root, batch_size, num_workers, _VAL_SHARE, shifts)
        self._resize, self._augment = resized_and_augmented(size)
        self.save_hyperparameters(ignore=["root", "num_workers"])
        self._train_images = train_images

    def prepare_data(self) -> None:
        if not any(find(self.root, "test")):
            for archive in list(find(self.root, "*.zip")):
                archives.unpack(archive)

    def read_test_set(self) -> LabelledImages:
        return self._images(self._paths("test"), is_training=False)

    def read_training_sets(self) -> tuple[LabelledImages, LabelledImages]:
        paths = self._paths("train") + self._paths("val", may_be_absent=True)
        patients = list(map(_patient, paths))
        if shared := set(patients) & set(map(_patient, self._paths("test"))):
            raise PMHError(
                f"`data.root`: {len(shared)} patients, such as {min(shared)}, are in both the training and the test "
                f"images under {self.root}, which would flatter the score. Use a copy with the publisher's split."
            )
        is_val = held_out(patients, _VAL_SHARE)
        by_name = {paths[row].name: paths[row] for row in np.flatnonzero(~is_val)}
        trained = first_rows("train_images", self._train_images, in_fixed_order(list(by_name), "training"))
        return (
            self._images([by_name[name] for name in trained], is_training=True),
            self._images([paths[row] for row in np.flatnonzero(is_val)], is_training=False),
        )

    def _paths(self, split: str, *, may_be_absent: bool = False) -> list[Path]:
        """Kaggle's archive holds everything twice, so only the nearest folder of that name is read."""
        folder = next(filter(Path.is_dir, find(self.root, split)), None)
        if folder is None and may_be_absent:
            return []
        if folder is None:
            raise LAYOUT.missing(self.root, f"{split}/")
        classes = [LAYOUT.require(folder, name) for name in CLASSES]
        return [of_class / name for of_class in classes for name in image_names(of_class)]

    def _images(self, paths: list[Path], *, is_training: bool) -> LabelledImages:
        classes = torch.tensor([CLASSES.index(path.parent.name.lower()) for path in paths])
        return LabelledImages(map(str, paths), self._augment if is_training else self._resize, classes)


def _patient(path: Path) -> str:
    found = _PATIENT.match(path.name)
    return (found[0] if found else f"{path.parent.name}/{path.stem}").lower()
