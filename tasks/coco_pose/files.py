"""COCO 2017's keypoint annotations and folders of images."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pmh_tasks.common import archives
from pmh_tasks.common.layout import Layout, find
from pmh_tasks.vision.images import image_names

from pmh_lightning.errors import PMHError

KEYPOINTS = 17
LAYOUT = Layout(
    "COCO 2017",
    "Get it from https://cocodataset.org/#download, or pass `--data.download true` to fetch it (20 GB).",
    """
    annotations/  (or annotations_trainval2017.zip)
      person_keypoints_train2017.json
      person_keypoints_val2017.json
    train2017/    (or train2017.zip; a test does without)
      000000000036.jpg
    val2017/      (or val2017.zip)
    """,
)
_SITE = "http://images.cocodataset.org"  # its certificate is for another name, so COCO itself links without TLS


@dataclass(frozen=True)
class People:
    """A row for each annotation, sorted by image. Crowds and people without keypoints are among them."""

    image_ids: NDArray[np.int64]
    paths: NDArray[np.bytes_]
    boxes: NDArray[np.float64]  # left, top, width, height
    areas: NDArray[np.float64]
    is_crowd: NDArray[np.bool_]
    keypoints: NDArray[np.float32]  # (rows, 17, 3): x, y, and 0 where it is not labelled

    def select(self, rows: NDArray[Any]) -> "People":
        return People(**{name: column[rows] for name, column in vars(self).items()})

    def with_a_pose(self) -> NDArray[np.intp]:
        """The rows that can be trained on and scored."""
        has_keypoints = (self.keypoints[..., 2] > 0).any(axis=1)
        return np.flatnonzero(has_keypoints & ~self.is_crowd & (self.boxes[:, 2:].max(axis=1) > 0))


def prepare(root: Path, split: str, download: bool) -> None:
    """Unpacks, and if allowed downloads, whichever of the split's annotations and images is not there."""
    if not any(find(root, _annotations(split))):
        _obtain(root, "annotations/annotations_trainval2017.zip", download)
    if _image_folder(root, split) is None:
        _obtain(root, f"zips/{split}.zip", download)


def read(root: Path, split: str) -> People:
    path = LAYOUT.require(root, _annotations(split))
    folder = _image_folder(root, split)
    if folder is None:
        raise LAYOUT.missing(root, f"images in {split}/")
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"), object_hook=_compact)
        names = {image["id"]: image["file_name"].rpartition("/")[2] for image in content["images"]}
        rows = sorted(content["annotations"], key=lambda row: (row["image_id"], row["id"]))
        shown = [names[row["image_id"]] for row in rows]
        people = People(
            np.array([row["image_id"] for row in rows], np.int64),
            np.array([bytes(folder / name) for name in shown], np.bytes_),
            np.array([row["bbox"] for row in rows], np.float64).reshape(len(rows), 4),
            np.array([row["area"] for row in rows], np.float64),
            np.array([row.get("iscrowd", 0) for row in rows], np.bool_),
            np.array([row["keypoints"] for row in rows], np.float32).reshape(len(rows), KEYPOINTS, 3),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise PMHError(
            f"{path} is not a whole file of COCO's annotations with {KEYPOINTS} keypoints "
            f"({type(error).__name__}: {str(error)[:200]}). Download or unpack it again."
        ) from error
    absent = {shown[row] for row in people.with_a_pose()}.difference(image_names(folder))
    if absent:
        raise PMHError(
            f"{folder} lacks {len(absent):,} of the images that {path.name} annotates, such as {min(absent)}. "
            f"Unpack {split}.zip again."
        )
    return people


def _annotations(split: str) -> str:
    return f"person_keypoints_{split}.json"


def _image_folder(root: Path, split: str) -> Path | None:
    """Folders of labels, and those that wrap an unpacked archive, have the same name."""
    return next((path for path in find(root, split) if path.is_dir() and image_names(path)), None)


def _obtain(root: Path, address: str, download: bool) -> None:
    name = address.rpartition("/")[2]
    archive = next(find(root, name), None)
    if archive is None and download:
        archive = root / name
        try:
            root.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(f"{_SITE}/{address}", str(archive))
        except OSError as error:
            raise PMHError(f"COCO's {name} could not be downloaded ({error}). Give a copy as `--data.root`.") from error
    if archive is not None:
        archives.unpack(archive)


def _compact(entry: dict[str, Any]) -> dict[str, Any]:
    """Applied while parsing: as Python's numbers, the training set's outlines would take most of a gigabyte."""
    if entry.pop("segmentation", None) is not None and "keypoints" in entry:
        entry["keypoints"] = np.array(entry["keypoints"], np.float32)
    return entry
