"""UCI HAR's text files, of which a line is one window of one signal."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pmh_tasks.common.layout import Layout
from pmh_tasks.common.public import PublicData
from torch import Tensor

from pmh_lightning.errors import PMHError

ACTIVITIES = ("walking", "walking_upstairs", "walking_downstairs", "sitting", "standing", "laying")
#: Each has the axes x, y and z. Accelerations are in g, and the gyroscope's rates in radians a second.
SENSORS = ("body_acc", "total_acc", "body_gyro")
READINGS = 128
_URL = "https://archive.ics.uci.edu/static/public/240/human+activity+recognition+using+smartphones.zip"
_LAYOUT = Layout(
    "UCI HAR",
    f"Get it from {_URL}.",
    """
    UCI HAR Dataset/  (or the zip file)
      train/
        subject_train.txt
        y_train.txt
        Inertial Signals/
          body_acc_x_train.txt
      test/
    """,
)
# UCI's zip file holds the makers' own, so that one counts as a file to be found too.
HAR = PublicData(
    _LAYOUT,
    "data/har",
    files=("subject_train.txt", "UCI*HAR*Dataset.zip"),
    archives=("human?activity?recognition*.zip",),
    urls={"human+activity+recognition+using+smartphones.zip": _URL},
)


class Windows(NamedTuple):
    """In the order of their recording."""

    #: ``(windows, 9, 128)``
    signals: Tensor
    #: From 0.
    activities: Tensor
    subjects: Tensor


def read(root: Path) -> tuple[Windows, Windows]:
    """The official training and test windows."""
    with HAR.unpacked(HAR.locate(root)) as outer, HAR.unpacked(outer) as file:
        train, test = (_windows(file.parent.parent, part) for part in ("train", "test"))
    shared = np.intersect1d(train.subjects.numpy(), test.subjects.numpy())
    if len(shared):
        raise PMHError(
            f"`data.root`: subject {shared[0]} is in both subject_train.txt and subject_test.txt under {root}, so the "
            f"test would not be of unseen people. {_LAYOUT.source}"
        )
    return train, test


def _windows(folder: Path, part: str) -> Windows:
    names = {"subject": 1, "y": 1} | {f"{sensor}_{axis}": READINGS for sensor in SENSORS for axis in "xyz"}
    paths = [_LAYOUT.require(folder, f"{name}_{part}.txt") for name in names]
    subjects, activities, *signals = tables = list(map(_numbers, paths, names.values()))
    for path, table in zip(paths, tables, strict=True):
        if len(table) != len(subjects):
            raise PMHError(f"{path} has {len(table)} rows, but {paths[0]} has {len(subjects)}. Unpack both again.")
    is_known = np.isin(activities[:, 0], range(1, len(ACTIVITIES) + 1))
    if not is_known.all():
        row = is_known.argmin()
        raise PMHError(f"{paths[1]}, row {row + 1}: the activity is {activities[row, 0]:g}, but it must be 1 to 6.")
    whole_numbers = (torch.from_numpy(column[:, 0]).long() for column in (activities - 1, subjects))
    return Windows(torch.from_numpy(np.stack(signals, axis=1)), *whole_numbers)


def _numbers(path: Path, columns: int) -> NDArray[Any]:
    expected = f"It must be UTF-8 text with {columns} to a line, between spaces or tabs, and no header."
    try:
        with warnings.catch_warnings(action="ignore"):  # of an empty file, which is refused below
            table = np.loadtxt(path, dtype=np.float32, ndmin=2, encoding="utf-8-sig")
    except ValueError as error:
        raise PMHError(f"{path} is not a table of numbers ({str(error)[:200]}). {expected}") from error
    if not len(table) or table.shape[1] != columns:
        raise PMHError(f"{path} has {table.shape[1] if len(table) else 'no'} numbers to a line. {expected}")
    is_finite = np.isfinite(table).all(axis=1)
    if not is_finite.all():
        raise PMHError(f"{path}, row {is_finite.argmin() + 1}: a value is not finite. Unpack the file again.")
    return table
