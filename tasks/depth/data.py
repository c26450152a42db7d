import numpy as np
from pmh_tasks.common.subsets import held_out
from pmh_tasks.depth import files
from pmh_tasks.depth.shifts import SHIFTS
from pmh_tasks.depth.views import Views
from pmh_tasks.vision.data import ImageDataModule

from pmh_lightning.errors import require_number

_VAL_SHARE = 0.05  # of the training rooms


class NYUDepthData(ImageDataModule):
    """NYU Depth v2 (Silberman et al., 2012), with its official 654 test images.

    A batch holds the pixels, the depths in metres and each image's index.

    Args:
        root: The folder that holds nyu_depth_v2_labeled.mat and splits.mat, or DenseDepth's nyu_data.
        batch_size: The number of images in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        height: The height that images are resized to, in pixels. Depths are scored at their own resolution.
        width: The width that images are resized to, in pixels.
        shifts: The names of the deployment shifts to score under. By default all are used.
    """

    all_shifts = SHIFTS

    def __init__(
        self,
        root: str = "data/depth",
        batch_size: int = 16,
        num_workers: int = 0,
        height: int = 240,
        width: int = 320,
        shifts: list[str] | None = None,
    ) -> None:
        super().__init__(root, batch_size, num_workers, _VAL_SHARE, shifts)
        require_number("height", height, positive=True)
        require_number("width", width, positive=True)
        self.save_hyperparameters(ignore=["root", "num_workers"])
        self._size = height, width

    def prepare_data(self) -> None:
        files.unpack(self.root)

    def read_test_set(self) -> Views:
        return Views(files.read(self.root, files.TEST), self._size)

    def read_training_sets(self) -> tuple[Views, Views]:
        views = files.read(self.root, files.TRAINING)
        is_val = held_out([view.room for view in views], _VAL_SHARE)
        train, val = ([views[row] for row in np.flatnonzero(rows)] for rows in (~is_val, is_val))
        return Views(train, self._size, augment=True), Views(val, self._size)
