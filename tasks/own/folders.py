import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from pmh_tasks.common.layout import visible_entries
from pmh_tasks.own.domains import Side, TwoDomains, listed, note
from pmh_tasks.vision.images import ImageFiles, LabelledImages, is_image
from torch import Tensor
from torch.utils.data import Dataset

from pmh_lightning.errors import PMHError, require_number

_FURTHER_SUFFIXES = (".bmp", ".webp", ".tif", ".tiff", ".gif")
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test"}


class FolderData(TwoDomains):
    """Two folders of images, which reach the model as squares of pixels from 0 to 1.

    Args:
        source: A folder that holds a folder of images for each class.
        deployment: A sample of the images that the model will meet. Those in a class's folder are labelled.
        size: The side of the square that is cut from each image's middle, after scaling its shorter side to fit.
        pool_share: The share of the deployment's images that the nuisance is estimated from, if they have labels.
        batch_size: Images in a batch.
        num_workers: Processes that load data.
    """

    def __init__(
        self,
        source: str | None = None,
        deployment: str | None = None,
        size: int = 224,
        pool_share: float = 0.4,
        batch_size: int = 32,
        num_workers: int = 0,
    ) -> None:
        super().__init__(source, deployment, pool_share, batch_size, num_workers)
        require_number("size", size, positive=True)
        self.save_hyperparameters(ignore=["source", "deployment", "num_workers", "size"])  # the model keeps that
        self.size = size

    def read_labels(self) -> tuple[list[str | None], list[str | None]]:
        source, deployment = _images_in(self.source), _images_in(self.deployment)
        classes = {name.casefold() for name in source.values() if name}
        if classes <= _SPLIT_NAMES or len(classes) < 2:
            found = f"its images are in {listed(sorted(classes))}" if classes else "its images are in no folder"
            raise PMHError(f"{self.source} needs a folder for each class, but {found}. Give the one that holds those.")
        folders = sorted({name for name in deployment.values() if name})
        if folders and classes.isdisjoint(name.casefold() for name in folders):
            note(
                f"The deployment's folders, {listed(folders)}, are none of the source's classes, so they are no labels."
            )
            deployment = dict.fromkeys(deployment)
        self._paths = {"source": list(source), "deployment": list(deployment)}
        ImageFiles([*source, *deployment]).require_whole()
        return list(source.values()), list(deployment.values())

    def dataset(self, side: Side, rows: Tensor, labels: Tensor) -> Dataset[Any]:
        return LabelledImages((self._paths[side][row] for row in rows.tolist()), partial(_square, self.size), labels)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> tuple[Tensor, Tensor]:
        """Images travel as bytes, and are scaled a batch at a time on the device."""
        return self.in_precision(batch[0] / 255), batch[1]


def _square(size: int, image: Image.Image) -> Image.Image:
    """Upright, as a phone's photograph is only by its metadata."""
    return ImageOps.fit(ImageOps.exif_transpose(image), (size, size))


def _images_in(root: Path) -> dict[str, str | None]:
    """By path, the name of the folder right under ``root`` that holds it, at any depth."""
    if not root.is_dir():
        raise PMHError(f"{root} is not a folder. Give a folder of images.")
    images: dict[str, str | None] = {}
    others: Counter[str] = Counter()
    for path in _files(root):
        if is_image(path.name) or path.suffix.lower() in _FURTHER_SUFFIXES:
            *folders, _ = path.relative_to(root).parts
            images[str(path)] = unicodedata.normalize("NFC", folders[0]).strip() if folders else None
        elif path.name.lower() not in ("thumbs.db", "desktop.ini"):
            others[path.suffix.lower() or path.name] += 1
    kinds = f"{others.total():,} files of the kinds {listed(others)}"
    if not images:
        raise PMHError(
            f"{root} holds no JPEG, PNG, BMP, WebP, TIFF or GIF images" + (f", only {kinds}." if others else ".")
        )
    if others:
        note(f"Left out of {root.name}, as they are not images that can be read: {kinds}.")
    return images


def _files(folder: Path) -> Iterator[Path]:
    for entry in visible_entries(folder):
        yield from _files(Path(entry)) if entry.is_dir() else [Path(entry)]
