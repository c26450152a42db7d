"""Images from STL-10's binary files, from CIFAR-10, or from a folder for each class."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import ImageOps
from pmh_tasks.cifar10 import files as cifar10
from pmh_tasks.common.layout import Layout, find
from pmh_tasks.common.subsets import held_out
from pmh_tasks.vision.images import image_names, read_image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from pmh_lightning.domains.listing import visible_entries
from pmh_lightning.errors import PMHError

LAYOUT = Layout(
    "STL-10, CIFAR-10 or folders of images",
    "Get stl10_binary.tar.gz from https://cs.stanford.edu/~acoates/stl10/.",
    """
    stl10_binary/  (or the archive)
      train_X.bin  train_y.bin  test_X.bin  test_y.bin  unlabeled_X.bin
    or cifar-10-batches-bin/, cifar-10-batches-py/ or their archives
    or train/CLASS/*.jpg and test/CLASS/*.jpg, or CLASS/*.jpg, or *.jpg without labels
    """,
)
ARCHIVE = "stl10_binary.tar*"
NO_LABEL = -1

_SIDE = 96
_IMAGE_BYTES = 3 * _SIDE * _SIDE
_TEST_SHARE = 0.2
_SPLITS = {"train", "test", "val", "valid", "validation"}


@dataclass(frozen=True)
class Images:
    """``read(row)`` gives one image, as ``uint8`` of shape ``(3, side, side)``."""

    read: Callable[[int], Tensor]
    labels: Tensor


def find_stl10(root: Path) -> Path | None:
    return next((path.parent for path in find(root, "train_X.bin")), None)


def read(root: Path, side: int) -> tuple[Images, Images]:
    """The training and the test set. ``side`` is what the images of a folder are cut to."""
    folder = find_stl10(root)
    if folder is not None:
        return _read_stl10(folder, "train"), _read_stl10(folder, "test")
    if root.is_file() and not root.name.lower().startswith("cifar"):
        raise LAYOUT.missing(root)
    source = cifar10.find(root)
    if source is not None:
        train, test = (Images(images.__getitem__, labels) for images, labels in cifar10.read(source))
        return train, test
    return _read_folders(root, side)


def read_unlabelled(root: Path) -> Images:
    path = LAYOUT.require(root, "unlabeled_X.bin")
    return Images(partial(_stl10_image, path), torch.full((_count(path),), NO_LABEL))


def _read_stl10(folder: Path, split: str) -> Images:
    images, labelled = (LAYOUT.require(folder, f"{split}_{part}.bin") for part in "Xy")
    labels = torch.from_numpy(np.fromfile(labelled, np.uint8)).long() - 1
    if len(labels) != _count(images) or not ((labels >= 0) & (labels < 10)).all():
        raise PMHError(
            f"{labelled} must hold a label from 1 to 10 for each of the {_count(images):,} images of {images.name}, "
            "and does not. Download or unpack STL-10 again."
        )
    return Images(partial(_stl10_image, images), labels)


def _count(path: Path) -> int:
    count, rest = divmod(path.stat().st_size, _IMAGE_BYTES)
    if rest or not count:
        raise PMHError(f"{path} does not hold whole images of 96 × 96 pixels. Download or unpack STL-10 again.")
    return count


def _stl10_image(path: Path, row: int) -> Tensor:
    """Read one at a time, as the unlabelled file has 2.8 GB. Each channel is stored column by column."""
    pixels = np.fromfile(path, np.uint8, _IMAGE_BYTES, offset=row * _IMAGE_BYTES)
    return torch.from_numpy(pixels).view(3, _SIDE, _SIDE).mT


def _read_folders(root: Path, side: int) -> tuple[Images, Images]:
    train_folder = _split_folder(root, "train")
    test_folder = train_folder and _split_folder(train_folder.parent, "test", "val", "valid", "validation")
    train = _classified(train_folder or root)
    if not train:
        raise LAYOUT.missing(root)
    if test_folder is None:
        is_held = held_out([f"{name}/{path.name}" for path, name in train.items()], _TEST_SHARE, "test")
        test = {path: name for (path, name), held in zip(train.items(), is_held, strict=True) if held}
    elif not (test := _classified(test_folder)):
        raise LAYOUT.missing(test_folder, "images")
    labels = {name: label for label, name in enumerate(sorted(set(train.values()) - {""}))} | {"": NO_LABEL}
    unknown = sorted(set(test.values()) - set(labels))
    if unknown:
        raise PMHError(f"{test_folder} has the class {unknown[0]!r}, which {train_folder} lacks. Rename or remove it.")
    first, second = (
        Images(partial(_file_image, list(part), side), torch.tensor([labels[name] for name in part.values()]))
        for part in ({path: name for path, name in train.items() if path not in test}, test)
    )
    return first, second


def _split_folder(root: Path, *names: str) -> Path | None:
    """A folder of trains among other classes is no split."""
    for folder in (path for name in names for path in find(root, name) if path.is_dir()):
        beside = {entry.name.lower() for entry in visible_entries(folder.parent) if entry.is_dir()}
        if beside <= _SPLITS or not image_names(folder):
            return folder
    return None


def _classified(folder: Path) -> dict[Path, str]:
    """Each image's class. Those that lie in ``folder`` itself have none, which is ``""``."""
    if not folder.is_dir():
        return {}
    classes = {Path(entry): entry.name.casefold() for entry in visible_entries(folder) if entry.is_dir()}
    return {path / image: name for path, name in ({folder: ""} | classes).items() for image in image_names(path)}


def _file_image(paths: list[Path], side: int, row: int) -> Tensor:
    return pil_to_tensor(ImageOps.fit(read_image(paths[row]), (side, side)))
