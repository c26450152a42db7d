"""Images with a depth for each pixel."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from pmh_tasks.depth.files import MILLIMETRES, View
from pmh_tasks.vision.dense import read_map
from pmh_tasks.vision.images import read_image
from torch import Tensor
from torchvision.transforms import v2

from pmh_lightning.domains.images.files import ImageFiles

#: In metres. A depth beyond it, or of 0, was not measured.
FARTHEST = 10.0


class Views(ImageFiles):
    """Items ``(image, depth in metres, index)``.

    Args:
        views: The files.
        size: What images are resized to, as (height, width).
        augment: For training: the depth is resized too, and both are mirrored half of the time.
    """

    def __init__(self, views: list[View], size: tuple[int, int], augment: bool = False) -> None:
        super().__init__(view.image for view in views)
        self._depths = ImageFiles(view.depth for view in views)
        self._size, self._augment = size, augment

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        image = read_image(self.path(row)).resize(self._size[::-1], Image.Resampling.BILINEAR)
        pixels, depth = v2.functional.pil_to_tensor(image), self._metres(row)
        if not self._augment:
            return pixels, depth, row
        # The nearest value, as a mean with a missing one would be a depth that was never measured.
        depth = v2.functional.resize(depth[None], self._size, v2.InterpolationMode.NEAREST_EXACT)[0]
        return (pixels.flip(-1), depth.flip(-1), row) if torch.rand(()) < 0.5 else (pixels, depth, row)

    def require_whole(self) -> None:
        super().require_whole()
        self._depths.require_whole()
        self._metres(0)

    def _metres(self, row: int) -> Tensor:
        """16-bit files are in millimetres. DenseDepth's training files have 8 bits, and 255 is 10 m."""
        values = np.asarray(read_map(self._depths.path(row), "depth"))
        steps_a_metre = 255 / FARTHEST if values.dtype == np.uint8 else MILLIMETRES
        return torch.from_numpy(values.astype(np.float32) / steps_a_metre)


def is_measured(depth: Tensor) -> Tensor:
    return (depth > 0) & (depth <= FARTHEST)
