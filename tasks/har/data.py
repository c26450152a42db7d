from functools import partial
from pathlib import Path
from typing import Any

import torch
from pmh_tasks.common.subsets import in_fixed_order
from pmh_tasks.har import files
from pmh_tasks.har.shifts import drifted
from torch.utils.data import Dataset, Subset, TensorDataset

from pmh_lightning.bases import Shifted, SplitDataModule
from pmh_lightning.errors import PMHError, require_number

#: Neighbours share half of their readings, so this is the nearest window that shares none.
_WINDOWS_APART = 2


class HARData(SplitDataModule):
    """UCI HAR's raw signals from a phone's sensors (Anguita et al., 2013), with no subject in two splits.

    A batch holds the signals, the activities and the subjects. ``earlier_set`` and ``later_set`` pair each training
    window with the next one that it does not overlap, within a subject's stretch of one activity.

    Args:
        root: The folder that holds UCI HAR Dataset, unpacked or as the zip file.
        download: Whether to fetch the data if ``root`` lacks it. By default it is fetched only into the default
            ``root``, so that a mistyped path is reported.
        batch_size: The number of windows in a batch.
        val_subjects: The number of the 21 training subjects that are set aside for validation.
        drift_levels: The strengths of sensor drift to score under. Each is one shift.
    """

    def __init__(
        self,
        root: str = files.HAR.default_root,
        download: bool | None = None,
        batch_size: int = 64,
        val_subjects: int = 4,
        drift_levels: tuple[float, ...] = (1, 2, 3),
    ) -> None:
        super().__init__(batch_size)
        require_number("val_subjects", val_subjects, positive=True)
        for level in drift_levels:
            require_number("drift_levels", level, positive=True)
        self.save_hyperparameters(ignore=["root", "download"])
        self._root, self._download = Path(root).expanduser(), download
        self._val_subjects, self._drift_levels = val_subjects, drift_levels

    def prepare_data(self) -> None:
        files.HAR.prepare(self._root, self._download)

    def setup(self, stage: str) -> None:
        if hasattr(self, "test_set"):
            return
        windows, test = files.read(self._root)
        subjects = in_fixed_order(windows.subjects.unique().tolist(), "validation")
        if len(subjects) < self._val_subjects + 2:
            raise PMHError(
                f"`val_subjects`: {self._val_subjects} of the {len(subjects)} training subjects would leave fewer "
                "than two to train on. Choose fewer."
            )
        is_val = torch.isin(windows.subjects, torch.tensor(subjects[: self._val_subjects]))
        self.train_set, self.val_set = (TensorDataset(*(c[rows] for c in windows)) for rows in (~is_val, is_val))
        self.test_set = TensorDataset(*test)

        changes = (windows.subjects.diff() != 0) | (windows.activities.diff() != 0)
        stretch = torch.cat([torch.zeros(1), changes.cumsum(dim=0)])[~is_val]
        earlier = (stretch[:-_WINDOWS_APART] == stretch[_WINDOWS_APART:]).nonzero().flatten()
        self.earlier_set = Subset(self.train_set, earlier.tolist())
        self.later_set = Subset(self.train_set, (earlier + _WINDOWS_APART).tolist())

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        return {f"drift_{level:g}": Shifted(dataset, partial(drifted, level)) for level in self._drift_levels}
