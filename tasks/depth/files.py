"""NYU Depth v2 as DenseDepth's folders, which its makers' MATLAB file is converted to."""

import re
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import scipy.io
from PIL import Image
from pmh_tasks.common import archives
from pmh_tasks.common.layout import Layout, find
from pmh_tasks.vision.images import image_names

from pmh_lightning.domains.listing import visible_entries
from pmh_lightning.errors import PMHError

LAYOUT = Layout(
    "NYU Depth v2",
    "Get the labelled set and its split from https://cs.nyu.edu/~silberman/datasets/nyu_depth_v2.html, or DenseDepth's "
    "larger nyu_data.zip, of which Kaggle has a copy.",
    """
    nyu_depth_v2_labeled.mat
    splits.mat
    or else:
    nyu2_train/  (or nyu_data.zip)
      basement_0001a_out/1.jpg, and its depth 1.png
    nyu2_test/
      00000_colors.png, and its depth 00000_depth.png
    """,
)
TRAINING, TEST = "nyu2_train", "nyu2_test"
MILLIMETRES = 1000


class View(NamedTuple):
    image: str
    depth: str
    room: str


def unpack(root: Path) -> None:
    if any(find(root, TEST)):
        return
    archive = next(find(root, "nyu_data.zip"), None)
    if archive is not None:
        archives.unpack(archive)
    elif (labelled := next(find(root, "nyu_depth_v2_labeled.mat"), None)) is not None:
        _convert(labelled, LAYOUT.require(root, "splits.mat"))
    else:
        raise LAYOUT.missing(root)


def read(root: Path, part: str) -> list[View]:
    top = next(filter(Path.is_dir, find(LAYOUT.require(root, TEST).parent, part)), None)
    folders = [] if top is None else [top, *(Path(entry) for entry in visible_entries(top) if entry.is_dir())]
    views = [view for folder in folders for view in _views(folder)]
    if not views:
        raise LAYOUT.missing(root, f"images in {part}/")
    return views


def _views(folder: Path) -> list[View]:
    """``bedroom_0001a_out`` and ``bedroom_0001b_out`` are two recordings of one room."""
    room = re.sub(r"(?<=\d)\D+$", "", folder.name.lower())
    names, views = {name.lower(): name for name in image_names(folder)}, []
    for key, name in names.items():
        depth = re.sub(r"_colors\.\w+$", "_depth.png", key) if "_colors." in key else _as_png(key)
        if depth == key:
            continue
        if depth not in names:
            raise PMHError(f"{folder / name} has no depth map {depth} beside it. Unpack the data again.")
        views.append(View(f"{folder}/{name}", f"{folder}/{names[depth]}", room))
    return views


def _as_png(name: str) -> str:
    return f"{name.rpartition('.')[0]}.png"


def _convert(labelled: Path, splits: Path) -> None:
    """MATLAB stores an image's axes in reverse, and a string as a reference to its characters."""
    try:
        numbers = scipy.io.loadmat(splits)
        rows = {TRAINING: numbers["trainNdxs"].flatten() - 1, TEST: numbers["testNdxs"].flatten() - 1}
    except Exception as error:  # a damaged file can fail in any way
        raise PMHError(f"{splits} is not a whole MATLAB file with trainNdxs and testNdxs. Fetch it again.") from error
    try:
        with h5py.File(labelled) as file:
            rooms = ["".join(map(chr, file[reference][()].flat)) for reference in file["scenes"][()].flat]
            with archives.unpacking(labelled, archives.folder_for(labelled)) as top:
                for part, row in ((name, int(number)) for name in rows for number in rows[name]):
                    folder = top / part / (re.sub(r"\W", "_", rooms[row]) if part == TRAINING else "")
                    folder.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(file["images"][row].T).save(folder / f"{row:05d}_colors.png", compress_level=1)
                    depth = (MILLIMETRES * file["depths"][row].T).round().astype(np.uint16)
                    Image.fromarray(depth).save(folder / f"{row:05d}_depth.png", compress_level=1)
    except (OSError, KeyError, IndexError) as error:
        raise PMHError(f"{labelled} is not the whole labelled set ({error}). Fetch it again.") from error
