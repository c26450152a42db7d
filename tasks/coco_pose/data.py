import numpy as np
from pmh_tasks.coco_pose import files
from pmh_tasks.coco_pose.crops import PersonCrops
from pmh_tasks.coco_pose.shifts import SHIFTS
from pmh_tasks.common.public import may_download
from pmh_tasks.common.subsets import held_out
from pmh_tasks.vision.data import ImageDataModule

from pmh_lightning.errors import PMHError, require_number

_DEFAULT_ROOT = "data/coco"
_DEEPEST_STRIDE = 32


class CocoPoseData(ImageDataModule):
    """People in COCO 2017 (Lin et al., 2014), cropped by their annotated boxes. The test set is val2017.

    Args:
        root: The folder that holds annotations, train2017 and val2017, or their zip files.
        download: Whether to fetch the data if ``root`` lacks it. By default it is fetched only into the default
            ``root``, so that a mistyped path is reported.
        batch_size: The number of people in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        height: The height of a crop in pixels, which must be a multiple of 32.
        width: The width of a crop in pixels, which must be a multiple of 32.
        val_share: The share of train2017's images that is set aside for validation.
        shifts: The names of the deployment shifts to score under. By default all are used.
        jitter: The share of the usual random scaling (±35%) and rotation (±45°) that training crops get, from 0 to 1.
    """

    all_shifts = SHIFTS

    def __init__(
        self,
        root: str = _DEFAULT_ROOT,
        download: bool | None = None,
        batch_size: int = 32,
        num_workers: int = 0,
        height: int = 256,
        width: int = 192,
        val_share: float = 0.03,
        shifts: list[str] | None = None,
        jitter: float = 1.0,
    ) -> None:
        super().__init__(root, batch_size, num_workers, val_share, shifts)
        for name, side in (("height", height), ("width", width)):
            if side <= 0 or side % _DEEPEST_STRIDE:
                raise PMHError(f"`{name}`: got {side}, but the networks need a positive multiple of {_DEEPEST_STRIDE}.")
        require_number("jitter", jitter, at_most=1)
        self.save_hyperparameters(ignore=["root", "download", "num_workers"])
        self._download = may_download(self.root, _DEFAULT_ROOT, download)
        self._size, self._jitter = (height, width), jitter

    def prepare_data(self) -> None:
        files.prepare(self.root, "val2017", self._download)
        if self.needs_training_data:
            files.prepare(self.root, "train2017", self._download)

    def read_test_set(self) -> PersonCrops:
        return PersonCrops(files.read(self.root, "val2017"), *self._size)

    def read_training_sets(self) -> tuple[PersonCrops, PersonCrops]:
        """Split by image, since the crops of one image overlap."""
        people = files.read(self.root, "train2017")
        usable = people.image_ids[people.with_a_pose()]
        is_val = np.isin(people.image_ids, usable[held_out(usable, self.val_share)])
        train = PersonCrops(people.select(~is_val), *self._size, augment=True, jitter=self._jitter)
        return train, PersonCrops(people.select(is_val), *self._size)
