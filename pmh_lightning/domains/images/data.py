"""Two folders of images as a DataModule."""

import base64
import hashlib
import io
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from pmh_lightning.arms.arm import DirectArm
from pmh_lightning.arms.constant import CONSTANT
from pmh_lightning.domains import labels, pairs
from pmh_lightning.domains.data import TwoDomains
from pmh_lightning.domains.groups import Groups
from pmh_lightning.domains.images.files import ImageFiles, Levels, images_in, levels_of, square
from pmh_lightning.domains.reading import Side
from pmh_lightning.errors import PMHError, listed, note, require_number

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test"}
_MOST_BYTES_KEPT = 2**31
_LARGEST_SIZE = 4096
_CROP_AREAS = (0.7, 1.0)
_IMAGES_SHOWN, _SIZE_SHOWN = 8, 96


class FolderData(TwoDomains):
    """Your own two folders of images, which reach the model as squares of pixels from 0 to 1.

    Args:
        source: The folder of labelled images, which holds a folder for each class.
        deployment: The folder with a sample of the images that the model will meet. Those in a class's folder count as
            labelled.
        size: The side of the square that is cut from each image's middle, after its shorter side is scaled to fit.
        pool_share: The share of the deployment's images that the nuisance is estimated from, if they have labels.
        batch_size: The number of images in a batch.
        num_workers: The number of processes that load data. With 0, the first 2 GiB of squares are kept in memory.
        pairs: Two folders of the same samples under the same names, as the source and as the deployment show them.
        case_sensitive: Whether letter case tells classes apart.
        train_share: The share of the deployment's labelled images that methods may learn from. By default it is
            ``pool_share``, or less if few would be left to score on.
        safeguards: Whether copies of a file stay on one side of each split.
        crops: Whether each labelled image that is trained on is a random crop, of 70% of the square's area or more.
        flips: Whether half of those are mirrored. Switch it off if left and right matter, as they do for writing.
    """

    def __init__(
        self,
        source: str | None = None,
        deployment: str | None = None,
        size: int = 224,
        pool_share: float = 0.4,
        batch_size: int = 32,
        num_workers: int = 0,
        pairs: list[str] | None = None,
        case_sensitive: bool = False,
        train_share: float | None = None,
        safeguards: bool = True,
        crops: bool = True,
        flips: bool = True,
    ) -> None:
        super().__init__(source, deployment, pairs, pool_share, train_share, safeguards, batch_size, num_workers)
        require_number("size", size, positive=True, at_most=_LARGEST_SIZE)
        self.save_hyperparameters(
            "pool_share", "batch_size", "train_share", "crops", "flips"
        )  # the model keeps the size
        self.size, self._case_sensitive = size, case_sensitive
        self._crops, self._flips = crops, flips

    def options(self) -> tuple[int, bool, bool, bool]:
        return self.size, self.num_workers == 0, self._case_sensitive, self._safeguards

    def read(self) -> "_FolderReading":
        return _FolderReading(self.source, self.deployment, self.pairs, *self.options())

    def read_frozen(self, inputs: dict[str, Any]) -> Dataset[Any]:
        paths = images_in(self.deployment)
        return _Squares(paths, inputs["size"], inputs["levels"], torch.full((len(paths),), labels.NO_CLASS), None)

    def arms(self) -> Sequence[DirectArm]:
        return [CONSTANT]

    def sizes(self) -> dict[str, Any]:
        return {"size": self.reading.inputs()["size"], "classes": self.classes}

    def _make_data_sets(self) -> None:
        super()._make_data_sets()
        changes = [v2.RandomResizedCrop(self.reading.inputs()["size"], _CROP_AREAS)] * self._crops
        changes += [v2.RandomHorizontalFlip()] * self._flips
        for images in (self.train_set, self.labelled_set):
            assert isinstance(images, _Squares)
            images.augmentation = v2.Compose(changes) if changes else None

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> tuple[Tensor, Tensor]:
        """Images travel as bytes, and are scaled a batch at a time on the device."""
        return self.in_precision(batch[0] / 255), batch[1]


class _Squares(ImageFiles):
    """Items ``(image, label, index)``. ``kept`` holds, by path, the squares that any data set has decoded."""

    def __init__(
        self, paths: Sequence[Path], size: int, levels: Levels | None, labels: Tensor, kept: dict[str, Tensor] | None
    ) -> None:
        super().__init__(map(str, paths))
        self._size, self._levels, self.labels, self._kept = size, levels, labels, kept
        self.augmentation: v2.Transform | None = None

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        path, kept = self.path(row), {} if self._kept is None else self._kept
        image = kept[path] if path in kept else square(path, self._size, self._levels)
        if len(kept) * image.numel() < _MOST_BYTES_KEPT:
            kept[path] = image
        return image if self.augmentation is None else self.augmentation(image), self.labels[row], row


class _FolderReading:
    def __init__(
        self,
        source: Path,
        deployment: Path,
        paired: Sequence[Path],
        size: int,
        keeps_squares: bool,
        case_sensitive: bool,
        safeguards: bool,
    ) -> None:
        self._size = size
        self._kept: dict[str, Tensor] | None = {} if keeps_squares else None
        self._paths: dict[Side, list[Path]] = {"source": images_in(source), "deployment": images_in(deployment)}
        first, second = _folders(source, self._paths["source"]), _folders(deployment, self._paths["deployment"])
        self.labels = labels.of_classes(source, first, _as_labels(source, first, second), case_sensitive)
        if paired:
            self._paths["source_pairs"], self._paths["deployment_pairs"] = _paired(paired)
        self.pairs = len(self._paths.get("source_pairs", ()))
        every = [path for paths in self._paths.values() for path in paths]
        self._levels = levels_of(every)
        if self._levels is not None:
            note("In images of over 8 bits a channel, {:g} is read as black and {:g} as white.".format(*self._levels))
        ImageFiles(map(str, every)).require_whole()
        self._digests = {side: [_digest(path) for path in paths] for side, paths in self._paths.items()}
        self.is_paired = torch.from_numpy(
            np.isin(self._digests["deployment"], self._digests.get("deployment_pairs", [""]))
        )
        self.groups = Groups.none(len(first), len(second))
        if safeguards:
            self.groups = Groups.of_copies(np.array(self._digests["source"] + self._digests["deployment"]), len(first))

    def learn_from(self, training_rows: Tensor, frozen: Mapping[str, Any] | None) -> None:
        if frozen is not None:
            self._size, self._levels = frozen["size"], frozen["levels"]

    def dataset(self, side: Side, rows: Tensor, labels: Tensor) -> _Squares:
        return _Squares([self._paths[side][row] for row in rows.tolist()], self._size, self._levels, labels, self._kept)

    def values(self, side: Side) -> Tensor:
        """Only the constant guess needs no Trainer, and it looks at nothing."""
        return torch.zeros(len(self._paths[side]), 1)

    def inputs(self) -> dict[str, Any]:
        return {"kind": "images", "size": self._size, "levels": self._levels and list(self._levels)}

    def digest(self) -> str:
        return hashlib.sha256(repr(self._digests).encode()).hexdigest()

    def shift(self) -> dict[str, Any]:
        return {"images": {side: self._strip(paths) for side, paths in self._paths.items() if "pairs" not in side}}

    def _strip(self, paths: list[Path]) -> str:
        """A few squares from all over the folder, side by side, as a JPEG in base64."""
        chosen = np.linspace(0, len(paths) - 1, min(_IMAGES_SHOWN, len(paths))).astype(int)
        squares = [square(paths[row], min(self._size, _SIZE_SHOWN), self._levels) for row in chosen]
        file = io.BytesIO()
        Image.fromarray(torch.cat(squares, dim=2).permute(1, 2, 0).numpy()).save(file, "JPEG")
        return base64.b64encode(file.getvalue()).decode()


def _folders(root: Path, paths: list[Path]) -> list[str]:
    """For each image, the name of the folder right under ``root`` that holds it, or an empty one."""
    parts = (path.relative_to(root).parts for path in paths)
    return [unicodedata.normalize("NFC", first).strip() if rest else "" for first, *rest in parts]


def _as_labels(source: Path, of_source: list[str], of_deployment: list[str]) -> list[str]:
    """The deployment's folders, if any of them is a class."""
    classes = {name.casefold() for name in of_source if name}
    if classes <= _SPLIT_NAMES or len(set(of_source) - {""}) < 2:
        found = f"its images are in {listed(sorted(classes))}" if classes else "its images are in no folder"
        raise PMHError(
            f"{source} needs a folder for each class, but {found}. Give the folder that holds the classes' folders."
        )
    folders = sorted(set(of_deployment) - {""})
    if folders and classes.isdisjoint(name.casefold() for name in folders):
        note(
            f"The deployment's folders, {listed(folders)}, are none of the source's classes, so they are not read as "
            "labels."
        )
        return [""] * len(of_deployment)
    return of_deployment


def _paired(roots: Sequence[Path]) -> list[list[Path]]:
    """By their paths within the folders, less the suffix. If they share none, in the order of their names."""
    sides = [images_in(root) for root in roots]
    names = [
        [unicodedata.normalize("NFC", path.relative_to(root).with_suffix("").as_posix()).casefold() for path in side]
        for root, side in zip(roots, sides, strict=True)
    ]
    if set(names[0]) & set(names[1]):
        rows, how = pairs.by_id(roots, names), "by their names"
    else:
        rows = pairs.in_order(roots, list(map(len, sides)), "give each pair's files one name")
        how = f"in the order of their names, such as {names[0][-1]!r} with {names[1][-1]!r}"
    note(f"{len(rows[0]):,} pairs are matched {how}.")
    return [[side[row] for row in own] for side, own in zip(sides, rows, strict=True)]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
