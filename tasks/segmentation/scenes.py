"""Images with a class for each pixel."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from pmh_tasks.segmentation.files import Scene
from pmh_tasks.vision.dense import read_map
from pmh_tasks.vision.images import read_image
from torch import Tensor
from torchvision.datasets import Cityscapes
from torchvision.transforms import v2

from pmh_lightning.domains.images.files import ImageFiles
from pmh_lightning.errors import PMHError

_SCORED = [entry for entry in Cityscapes.classes if not entry.ignore_in_eval]
CLASSES = tuple(entry.name.replace(" ", "_") for entry in _SCORED)
#: The class of a pixel that is neither trained on nor scored.
VOID = 255
_LAST_ID = 34  # GTA5's number for a licence plate
_CLASS_OF_ID = np.full(_LAST_ID + 1, VOID, np.uint8)
_CLASS_OF_ID[[entry.id for entry in _SCORED]] = [entry.train_id for entry in _SCORED]


class Scenes(ImageFiles):
    """Items ``(image, classes, index)``. Sizes are (height, width).

    Args:
        scenes: The files.
        size: What images are resized to.
        crop: For training, the side of a random square that is then cut out, and mirrored half of the time.
        keeps_label_size: Whether the classes stay at their file's resolution, where Cityscapes is scored.
    """

    def __init__(
        self, scenes: list[Scene], size: tuple[int, int], crop: int | None = None, keeps_label_size: bool = False
    ) -> None:
        super().__init__(scene.image for scene in scenes)
        self._labels = ImageFiles(scene.labels for scene in scenes)
        self._size, self._crop, self._keeps_label_size = size, crop, keeps_label_size

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        # Each is resized on its own, as some of GTA5's label files differ in size from their images.
        image = read_image(self.path(row)).resize(self._size[::-1], Image.Resampling.BILINEAR)
        pixels, classes = v2.functional.pil_to_tensor(image), self._classes(row)
        if self._crop is None:
            return pixels, classes, row
        top, left = (int(torch.randint(side - self._crop + 1, ())) for side in self._size)
        pixels, classes = (x[..., top : top + self._crop, left : left + self._crop] for x in (pixels, classes))
        return (pixels.flip(-1), classes.flip(-1), row) if torch.rand(()) < 0.5 else (pixels, classes, row)

    def require_whole(self) -> None:
        super().require_whole()
        self._labels.require_whole()
        self._classes(0)

    def _classes(self, row: int) -> Tensor:
        labels = read_map(self._labels.path(row), "label id")
        ids = np.asarray(
            labels if self._keeps_label_size else labels.resize(self._size[::-1], Image.Resampling.NEAREST)
        )
        if ids.max() > _LAST_ID:
            raise PMHError(
                f"{self._labels.path(row)} holds the value {ids.max()}, but label ids end at {_LAST_ID}. If it was "
                "converted to the 19 training ids, use the original file."
            )
        return torch.from_numpy(_CLASS_OF_ID[ids])
